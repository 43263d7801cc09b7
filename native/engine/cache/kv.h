#pragma once

#include "engine/cache/block.h"
#include "engine/model.h"

namespace llamaloop {

// Every llama_memory_* and llama_state_* call, and a count of the cells in use, which llama.cpp
// does not report. A cell holds one token and may belong to several slots.
class Kv {
 public:
  // The partial state is the window's cells and the recurrent state.
  enum class Part { kAll, kPartial };

  // While it lives, the scratch slot shares some of another slot's cells, and its recurrent state.
  class Excerpt {
   public:
    Excerpt(Kv& kv, int from, size_t begin, size_t end);
    static Excerpt of_position(Kv& kv, int from, llama_pos position) {
      return {kv, from, {position, position + 1}};
    }
    Excerpt(const Excerpt&) = delete;
    ~Excerpt();
    const int slot;

   private:
    Excerpt(Kv& kv, int from, std::pair<llama_pos, llama_pos> positions);
    llama_memory_t memory_;
  };

  // `text_of` gives a slot's text, at least as far as any length that is asked about.
  Kv(const Model& model, std::function<const Tokens&(int slot)> text_of);

  // For models that keep nothing between batches. Some have no cache at all.
  static void forget_all(const Model& model);

  size_t free_cells() const { return free_.size(); }
  size_t length(int slot) const { return cells_[slot].size(); }
  // Of the cells of `slot` from `begin` to `end`, those that no other slot has.
  size_t own_cells(int slot, size_t begin = 0, size_t end = SIZE_MAX) const;
  // The cells that any of `slots` holds, with the first `length` of `other`.
  size_t cells_of(const std::vector<int>& slots, int other = 0, size_t length = 0) const;
  // The position that follows `length` cells. A length within an image gives the image's, so that its cells
  // are saved and loaded with the block that it ends in.
  llama_pos position(int slot, size_t length) const;
  bool ends_at(int slot, size_t length) const { return positions(slot).second + 1 == position(slot, length); }
  // The first and last position that every layer still has; -1 for none.
  std::pair<llama_pos, llama_pos> positions(int slot) const;

  // Accounts for cells that llama.cpp has just added.
  void note_added(int slot, size_t count);
  // A recurrent state must be dropped first, unless `length` is 0 or llama.cpp can roll it back there.
  void truncate(int slot, size_t length);
  // Lets the empty slot `to` share the first cells of `from`. The last `unshared` are counted as new.
  void share(int from, int to, size_t length, size_t unshared);
  void take_recurrent_state(int slot, const Excerpt& from);
  // Extends `slot` to `length` from saved cells, all of which must fit for a moment.
  bool append(int slot, const State& cells, size_t length);

  size_t saved_bytes(int slot, Part part) const;
  // Null if there is no memory for it.
  std::shared_ptr<State> save(int slot, Part part) const;
  // Replaces that part, and counts no cells.
  bool load(int slot, const State& state, Part part);

  bool is_consistent() const;

 private:
  std::function<const Tokens&(int)> text_of_;
  llama_context* context_;
  llama_memory_t memory_;
  int scratch_slot_;
  std::vector<std::vector<uint32_t>> cells_;  // by slot
  std::vector<uint8_t> owners_;               // by cell
  std::vector<uint32_t> free_;
};

}  // namespace llamaloop
