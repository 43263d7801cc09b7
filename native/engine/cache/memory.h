#pragma once

#include "engine/cache/kv.h"

namespace llamaloop {

// What can be shared, rewound and saved in one kind of memory.
//
// A text is its cells, which can be cut anywhere, and in most kinds also a part that holds for one length
// only: a window or a recurrent state. A copy of that part is a checkpoint.
class Memory {
 public:
  static std::unique_ptr<Memory> of(const Model& model, Kv& kv);
  virtual ~Memory() = default;

  virtual bool needs_checkpoints() const = 0;
  // Otherwise a checkpoint holds everything.
  virtual bool has_cells() const { return true; }
  // Whether a slot can go back to any length within the batch that it has just decoded.
  virtual bool rewinds_within_batch() const = 0;
  // Whether it can go back to `length` now, without a checkpoint.
  virtual bool can_rewind(int slot, size_t length) const = 0;
  // How many free cells it takes to share a prefix of this length.
  virtual size_t unshared_cells(size_t) const { return 0; }

  // These leave a slot in need of a checkpoint, unless there are none or `cut` can rewind.
  virtual void cut(int slot, size_t length) { kv_.truncate(slot, length); }
  virtual void share(int from, int to, size_t length) { kv_.share(from, to, length, unshared_cells(length)); }

  // Saving gives null where it fails. `length` is the slot's, or one that it can rewind to.
  virtual StatePtr save_cells(int slot, size_t begin, size_t end) = 0;
  virtual StatePtr save_checkpoint(int slot, size_t length) = 0;
  virtual bool load_checkpoint(int slot, const State& state, size_t length) = 0;
  // What saving this many of a slot's cells would take, with one checkpoint.
  virtual uint64_t saved_bytes(int slot, size_t cells) const = 0;

 protected:
  explicit Memory(Kv& kv) : kv_(kv) {}
  Kv& kv_;
};

}  // namespace llamaloop
