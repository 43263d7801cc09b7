#include "engine/kv.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace llamaloop {

Kv::Kv(const Model& model)
    : context_(model.context()),
      memory_(llama_get_memory(context_)),
      scratch_slot_(model.slots),
      cells_(model.slots + 1),
      owners_(model.pool_tokens),
      free_(model.pool_tokens) {
  std::iota(free_.begin(), free_.end(), 0);
  forget_all(model);
}

void Kv::forget_all(const Model& model) {
  if (llama_memory_t memory = llama_get_memory(model.context())) llama_memory_clear(memory, false);
}

size_t Kv::own_cells(int slot) const {
  return std::count_if(cells_[slot].begin(), cells_[slot].end(),
                       [&](uint32_t cell) { return owners_[cell] == 1; });
}

size_t Kv::cells_of(const std::vector<int>& slots) const {
  std::vector<bool> held(owners_.size());
  for (int slot : slots) {
    for (uint32_t cell : cells_[slot]) held[cell] = true;
  }
  return std::count(held.begin(), held.end(), true);
}

void Kv::note_decoded(int slot, size_t count) {
  if (count > free_.size()) throw std::logic_error("more tokens were decoded than the cache holds");
  for (; count > 0; count--) {
    owners_[free_.back()] = 1;
    cells_[slot].push_back(free_.back());
    free_.pop_back();
  }
}

void Kv::truncate(int slot, size_t length) {
  // An empty slot is cleared all the same: a failed decode leaves cells that were never counted.
  if (length > 0 && length >= cells_[slot].size()) return;
  if (!llama_memory_seq_rm(memory_, slot, length == 0 ? -1 : static_cast<llama_pos>(length), -1)) {
    throw std::runtime_error("this model's cache cannot be rewound");
  }
  for (auto& cells = cells_[slot]; cells.size() > length; cells.pop_back()) {
    if (--owners_[cells.back()] == 0) free_.push_back(cells.back());
  }
}

void Kv::share(int from, int to, size_t length) {
  // In a unified cache this only tags cells. A recurrent state would ignore the range.
  llama_memory_seq_cp(memory_, from, to, 0, static_cast<llama_pos>(length));
  cells_[to].assign(cells_[from].begin(), cells_[from].begin() + length);
  for (uint32_t cell : cells_[to]) owners_[cell]++;
}

std::shared_ptr<State> Kv::save(int slot, size_t length) {
  if (length < cells_[slot].size()) {
    truncate(scratch_slot_, 0);
    share(slot, scratch_slot_, length);
    slot = scratch_slot_;
  }
  std::shared_ptr<State> state;
  try {
    state = std::make_shared<State>(llama_state_seq_get_size(context_, slot));
    if (llama_state_seq_get_data(context_, state->bytes.get(), state->size, slot) != state->size)
      state.reset();
  } catch (const std::bad_alloc&) {
    // A state that cannot be kept is recomputed.
  }
  if (slot == scratch_slot_) truncate(scratch_slot_, 0);
  return state;
}

bool Kv::restore(int slot, const State& state, size_t length) {
  const bool whole = length <= free_.size() &&
                     llama_state_seq_set_data(context_, state.bytes.get(), state.size, slot) == state.size &&
                     llama_memory_seq_pos_max(memory_, slot) + 1 == static_cast<llama_pos>(length);
  if (whole) {
    note_decoded(slot, length);
  } else {
    truncate(slot, 0);
  }
  return whole;
}

bool Kv::is_consistent() const {
  std::vector<int> slots(cells_.size());
  std::iota(slots.begin(), slots.end(), 0);
  return cells_of(slots) + free_.size() == owners_.size() &&
         std::all_of(slots.begin(), slots.end(), [&](int slot) {
           return llama_memory_seq_pos_max(memory_, slot) + 1 == static_cast<llama_pos>(length(slot));
         });
}

}  // namespace llamaloop
