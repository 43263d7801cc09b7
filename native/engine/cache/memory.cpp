#include "engine/cache/memory.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace llamaloop {
namespace {

using Part = Kv::Part;

class FullAttention : public Memory {
 public:
  explicit FullAttention(Kv& kv) : Memory(kv) {}

  bool needs_checkpoints() const override { return false; }
  bool rewinds_within_batch() const override { return true; }
  bool can_rewind(int, size_t) const override { return true; }
  StatePtr save_cells(int slot, size_t begin, size_t end) override {
    return kv_.save(Kv::Excerpt(kv_, slot, begin, end).slot, Part::kAll);
  }
  StatePtr save_checkpoint(int, size_t) override { return nullptr; }
  bool load_checkpoint(int, const State&, size_t) override { return false; }
  uint64_t saved_bytes(int slot, size_t cells) const override {
    return uint64_t{kv_.saved_bytes(slot, Part::kAll)} * cells / kv_.length(slot);
  }
};

// Some layers attend to everything, and the others keep a recurrent state, a window or both.
class Hybrid : public Memory {
 public:
  Hybrid(Kv& kv, size_t window) : Memory(kv), window_(window), nothing_(kv.save(0, Part::kPartial)) {
    if (!nothing_) throw std::runtime_error("this model's cache cannot be saved");
  }

  bool needs_checkpoints() const override { return true; }
  bool rewinds_within_batch() const override { return false; }
  bool can_rewind(int, size_t) const override { return false; }
  // Each slot gets a window of its own, and llama.cpp's room for windows is no larger than the pool.
  size_t unshared_cells(size_t length) const override { return std::min(length, window_); }

  void cut(int slot, size_t length) override {
    if (length > 0 && length < kv_.length(slot)) drop_recurrent_state(slot);
    kv_.truncate(slot, length);
  }

  void share(int from, int to, size_t length) override {
    Memory::share(from, to, length);
    drop_recurrent_state(to);
    const llama_pos last = kv_.positions(from).second;
    if (window_ == 0 || last < 0) return;
    // Shared cells of a window are never recycled. Only loading another window lets go of them.
    StatePtr one_cell;
    {
      const auto excerpt = Kv::Excerpt::of_position(kv_, from, last);
      drop_recurrent_state(excerpt.slot);
      one_cell = kv_.save(excerpt.slot, Part::kPartial);
    }
    if (!one_cell || !kv_.load(to, *one_cell, Part::kPartial))
      throw std::runtime_error("a window cannot be shared");
  }

  // A whole state ends in its partial one, which is swapped for an empty one here.
  StatePtr save_cells(int slot, size_t begin, size_t end) override {
    const Kv::Excerpt excerpt(kv_, slot, begin, end);
    drop_recurrent_state(excerpt.slot);
    const std::shared_ptr<State> all = kv_.save(excerpt.slot, Part::kAll);
    if (window_ == 0 || !all) return all;
    const StatePtr window = kv_.save(excerpt.slot, Part::kPartial);
    if (!window) return nullptr;
    const size_t kept = all->size - (window->size - kHeaderBytes);
    if (std::memcmp(all->bytes + kept, window->bytes + kHeaderBytes, all->size - kept) != 0) return nullptr;
    const auto cells = std::make_shared<State>(kept + nothing_->size - kHeaderBytes);
    std::memcpy(cells->bytes, all->bytes, kept);
    std::memcpy(cells->bytes + kept, nothing_->bytes + kHeaderBytes, cells->size - kept);
    return cells;
  }

  // Not from an excerpt, which would miss a rollback that is still to be done.
  StatePtr save_checkpoint(int slot, size_t) override { return kv_.save(slot, Part::kPartial); }
  bool load_checkpoint(int slot, const State& state, size_t length) override {
    return kv_.load(slot, state, Part::kPartial) && kv_.ends_at(slot, length);
  }
  uint64_t saved_bytes(int slot, size_t cells) const override {
    const uint64_t partial = kv_.saved_bytes(slot, Part::kPartial);
    return (kv_.saved_bytes(slot, Part::kAll) - partial) * cells / kv_.length(slot) + partial;
  }

 protected:
  const size_t window_;

 private:
  // llama.cpp starts every state with a magic number and the slot's id.
  static constexpr size_t kHeaderBytes = 8;

  // Loading an empty partial state leaves a window as it is.
  void drop_recurrent_state(int slot) { kv_.load(slot, *nothing_, Part::kPartial); }

  const StatePtr nothing_;
};

// With no recurrent state, a slot can go back for as long as the cells behind its window are not recycled.
class SlidingWindow : public Hybrid {
 public:
  using Hybrid::Hybrid;

  bool rewinds_within_batch() const override { return true; }
  bool can_rewind(int slot, size_t length) const override {
    const auto [first, last] = kv_.positions(slot);
    const size_t end = kv_.position(slot, length);
    return first >= 0 && size_t(first) <= end - std::min(end, window_ - 1) && size_t(last + 1) >= end;
  }
  StatePtr save_checkpoint(int slot, size_t length) override {
    return kv_.save(Kv::Excerpt(kv_, slot, 0, length).slot, Part::kPartial);
  }
};

// Recurrent models, and any other whose state cannot be taken apart.
class WholeState : public Memory {
 public:
  explicit WholeState(Kv& kv) : Memory(kv) {}

  bool needs_checkpoints() const override { return true; }
  bool has_cells() const override { return false; }
  bool rewinds_within_batch() const override { return false; }
  bool can_rewind(int, size_t) const override { return false; }
  StatePtr save_cells(int, size_t, size_t) override { return nullptr; }
  StatePtr save_checkpoint(int slot, size_t) override { return kv_.save(slot, Part::kAll); }
  bool load_checkpoint(int slot, const State& state, size_t length) override {
    const bool is_loaded = kv_.load(slot, state, Part::kAll) && kv_.ends_at(slot, length);
    is_loaded ? kv_.note_added(slot, length) : kv_.truncate(slot, 0);
    return is_loaded;
  }
  uint64_t saved_bytes(int slot, size_t) const override { return kv_.saved_bytes(slot, Part::kAll); }
};

}  // namespace

std::unique_ptr<Memory> Memory::of(const Model& model, Kv& kv) {
  const size_t window = llama_model_n_swa(model.weights());
  switch (model.memory) {
    case MemoryKind::kWholeState: return std::make_unique<WholeState>(kv);
    case MemoryKind::kHybrid: return std::make_unique<Hybrid>(kv, window);
    case MemoryKind::kSlidingWindow:
      // Some files name a window that llama.cpp does not use.
      if (kv.saved_bytes(0, Part::kPartial) < kv.saved_bytes(0, Part::kAll))
        return std::make_unique<SlidingWindow>(kv, window);
      [[fallthrough]];
    default: return std::make_unique<FullAttention>(kv);
  }
}

}  // namespace llamaloop
