#pragma once

#include "engine/cache/memory.h"
#include "engine/sequence.h"

namespace llamaloop {

struct Checkpoint {
  size_t length = 0;
  StatePtr state;
};

// A slot is running, idle (its text is kept for a later request) or empty.
struct Slot {
  bool is_idle() const { return !runner && !tokens.empty(); }

  Sequence* runner = nullptr;
  Hash key{};
  Tokens tokens;                     // exactly those in its cells
  bool is_whole = true;              // otherwise it has only the cells, and needs a checkpoint to go on
  bool may_be_rolling_back = false;  // llama.cpp finishes that in the next batch
  Checkpoint newest;                 // kept here whatever the tiers can hold
  UseTime last_used;
  uint64_t idle_since = 0;  // counted in tokens decoded
  size_t durable = 0;       // this many of its tokens belong on disk,
  size_t saved = 0;         // and this many have been seen to
};

// The slots of the KV cache. Changing one through these methods keeps its record true.
class Pool {
 public:
  // How many drafted tokens at the end of a batch can be taken back: by themselves, and at all.
  struct Undo {
    size_t by_rollback, most;
  };

  explicit Pool(const Model& model);

  int size() const { return static_cast<int>(slots_.size()); }
  Slot& operator[](int slot) { return slots_[slot]; }
  const Slot& operator[](int slot) const { return slots_[slot]; }
  const Kv& kv() const { return kv_; }
  Memory& memory() const { return *memory_; }
  size_t used_cells() const { return capacity - kv_.free_cells(); }
  std::vector<int> running() const;
  // Least recently used first.
  std::vector<int> idle() const;
  // -1 if there is none.
  int first_empty() const;
  // Whether a text can go on from this many of the slot's tokens without a checkpoint.
  bool can_resume(int slot, size_t length) const;

  Undo undo_limits(int slot, bool is_alone) const;
  void expect_draft(int slot, size_t tokens);

  void cut(int slot, size_t length);
  void share(int from, int to, size_t length);
  // These bring a running slot to `length` of its runner's tokens, and say whether the state was usable.
  bool load_cells(int slot, const State& cells, size_t length);
  bool load_checkpoint(int slot, const Checkpoint& checkpoint);
  // Accounts for `count` tokens of the last batch, and drops those that its runner has not accepted.
  void note_decoded(int slot, size_t count);

  bool is_consistent() const;

  const size_t capacity;
  const bool skips_unseen_cells;  // in attention
  uint64_t decoded = 0;

 private:
  void follow_runner(int slot, size_t length);

  Kv kv_;
  std::unique_ptr<Memory> memory_;
  std::vector<Slot> slots_;
  const size_t rollback_tokens_;
  const bool can_mark_;
  // The recurrent state from before a batch. It is shared, and the batch writes elsewhere, so it costs no
  // copy.
  std::optional<Kv::Excerpt> mark_;
};

}  // namespace llamaloop
