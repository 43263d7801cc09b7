#include "engine/cache/kv.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "engine/image/cells.h"

namespace llamaloop {
namespace {

llama_state_seq_flags flags_of(Kv::Part part) {
  return part == Kv::Part::kPartial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0;
}

}  // namespace

Kv::Excerpt::Excerpt(Kv& kv, int from, size_t begin, size_t end)
    : Excerpt(kv, from, {kv.position(from, begin), kv.position(from, end)}) {}

Kv::Excerpt::Excerpt(Kv& kv, int from, std::pair<llama_pos, llama_pos> positions)
    : slot(kv.scratch_slot_), memory_(kv.memory_) {
  llama_memory_seq_cp(memory_, from, slot, positions.first, positions.second);
}

Kv::Excerpt::~Excerpt() { llama_memory_seq_rm(memory_, slot, -1, -1); }

Kv::Kv(const Model& model, std::function<const Tokens&(int)> text_of)
    : text_of_(std::move(text_of)),
      context_(model.context()),
      memory_(llama_get_memory(context_)),
      scratch_slot_(model.slots),
      cells_(model.slots),
      owners_(model.pool_tokens),
      free_(model.pool_tokens) {
  std::iota(free_.begin(), free_.end(), 0);
  forget_all(model);
}

void Kv::forget_all(const Model& model) {
  if (llama_memory_t memory = llama_get_memory(model.context())) llama_memory_clear(memory, false);
}

size_t Kv::own_cells(int slot, size_t begin, size_t end) const {
  const auto& cells = cells_[slot];
  return std::count_if(cells.begin() + begin, cells.begin() + std::min(end, cells.size()),
                       [&](uint32_t cell) { return owners_[cell] == 1; });
}

size_t Kv::cells_of(const std::vector<int>& slots, int other, size_t length) const {
  std::vector<bool> held(owners_.size());
  size_t count = 0;
  const auto add = [&](int slot, size_t end) {
    for (size_t i = 0; i < end; i++) {
      count += !held[cells_[slot][i]];
      held[cells_[slot][i]] = true;
    }
  };
  for (int slot : slots) add(slot, cells_[slot].size());
  add(other, length);
  return count;
}

std::pair<llama_pos, llama_pos> Kv::positions(int slot) const {
  return {llama_memory_seq_pos_min(memory_, slot), llama_memory_seq_pos_max(memory_, slot)};
}

llama_pos Kv::position(int slot, size_t length) const {
  const Tokens& text = text_of_(slot);
  return static_cast<llama_pos>(position_at(text, cut_point(text, length)));
}

void Kv::note_added(int slot, size_t count) {
  if (count > free_.size()) throw std::logic_error("more tokens were added than the cache holds");
  for (; count > 0; count--) {
    owners_[free_.back()] = 1;
    cells_[slot].push_back(free_.back());
    free_.pop_back();
  }
}

void Kv::truncate(int slot, size_t length) {
  // An empty slot is cleared all the same: a failed decode leaves cells that were never counted.
  if (length > 0 && length >= cells_[slot].size()) return;
  if (!llama_memory_seq_rm(memory_, slot, length == 0 ? -1 : position(slot, length), -1)) {
    throw std::runtime_error("this model's cache cannot be rewound");
  }
  for (auto& cells = cells_[slot]; cells.size() > length; cells.pop_back()) {
    if (--owners_[cells.back()] == 0) free_.push_back(cells.back());
  }
}

void Kv::share(int from, int to, size_t length, size_t unshared) {
  // In a unified cache this only tags cells.
  llama_memory_seq_cp(memory_, from, to, 0, position(from, length));
  cells_[to].assign(cells_[from].begin(), cells_[from].begin() + (length - unshared));
  for (uint32_t cell : cells_[to]) owners_[cell]++;
  note_added(to, unshared);
}

void Kv::take_recurrent_state(int slot, const Excerpt& from) {
  // No range applies to a recurrent state.
  llama_memory_seq_cp(memory_, from.slot, slot, 0, 0);
}

bool Kv::append(int slot, const State& cells, size_t length) {
  const size_t held = cells_[slot].size();
  const bool is_loaded = load(scratch_slot_, cells, Part::kAll);
  if (is_loaded)
    llama_memory_seq_cp(memory_, scratch_slot_, slot, position(slot, held), position(slot, length));
  llama_memory_seq_rm(memory_, scratch_slot_, -1, -1);
  if (is_loaded) note_added(slot, length - held);
  return is_loaded;
}

size_t Kv::saved_bytes(int slot, Part part) const {
  return llama_state_seq_get_size_ext(context_, slot, flags_of(part));
}

std::shared_ptr<State> Kv::save(int slot, Part part) const try {
  const auto state = std::make_shared<State>(saved_bytes(slot, part));
  const size_t written =
      llama_state_seq_get_data_ext(context_, state->bytes, state->size, slot, flags_of(part));
  return written > 0 && written == state->size ? state : nullptr;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool Kv::load(int slot, const State& state, Part part) {
  const size_t read = llama_state_seq_set_data_ext(context_, state.bytes, state.size, slot, flags_of(part));
  return read > 0 && read == state.size;
}

bool Kv::is_consistent() const {
  std::vector<int> slots(cells_.size());
  std::iota(slots.begin(), slots.end(), 0);
  return cells_of(slots) + free_.size() == owners_.size() && positions(scratch_slot_).second < 0;
}

}  // namespace llamaloop
