#pragma once

#include "engine/model.h"

namespace llamaloop {

// Every llama_memory_* and llama_state_* call, and a count of the cells in use, which llama.cpp
// does not report. A cell holds one token and may belong to several slots.
class Kv {
 public:
  explicit Kv(const Model& model);

  // For models that keep nothing between batches. Some have no cache at all.
  static void forget_all(const Model& model);

  size_t free_cells() const { return free_.size(); }
  size_t length(int slot) const { return cells_[slot].size(); }
  // The cells that clearing `slot` would free.
  size_t own_cells(int slot) const;
  // The cells that any of `slots` holds.
  size_t cells_of(const std::vector<int>& slots) const;

  // Accounts for tokens that llama_decode has just added.
  void note_decoded(int slot, size_t count);
  // A length other than 0 must be within the model's `Rewind`.
  void truncate(int slot, size_t length);
  // Lets the empty slot `to` share the first cells of `from`. Full attention only.
  void share(int from, int to, size_t length);

  // Saving less than the whole slot needs full attention.
  std::shared_ptr<State> save(int slot, size_t length);
  // Fills an empty slot with fresh cells. It stays empty if the state is not `length` tokens of this model.
  bool restore(int slot, const State& state, size_t length);

  // Whether llama.cpp agrees with the lengths counted here.
  bool is_consistent() const;

 private:
  llama_context* context_;
  llama_memory_t memory_;
  int scratch_slot_;
  std::vector<std::vector<uint32_t>> cells_;  // by slot
  std::vector<uint8_t> owners_;               // by cell
  std::vector<uint32_t> free_;
};

}  // namespace llamaloop
