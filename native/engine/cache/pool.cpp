#include "engine/cache/pool.h"

#include <algorithm>

namespace llamaloop {

Pool::Pool(const Model& model)
    : capacity(model.pool_tokens),
      skips_unseen_cells(model.is_exact),
      kv_(model,
          [this](int slot) -> const Tokens& {
            return slots_[slot].runner ? slots_[slot].runner->tokens : slots_[slot].tokens;
          }),
      memory_(Memory::of(model, kv_)),
      slots_(model.slots),
      rollback_tokens_(memory_->rewinds_within_batch() ? SIZE_MAX : llama_n_rs_seq(model.context())),
      can_mark_(model.is_recurrent()) {}

std::vector<int> Pool::running() const {
  std::vector<int> found;
  for (int i = 0; i < size(); i++) {
    if (slots_[i].runner) found.push_back(i);
  }
  return found;
}

std::vector<int> Pool::idle() const {
  std::vector<int> found;
  for (int i = 0; i < size(); i++) {
    if (slots_[i].is_idle()) found.push_back(i);
  }
  std::sort(found.begin(), found.end(),
            [&](int a, int b) { return slots_[a].last_used < slots_[b].last_used; });
  return found;
}

int Pool::first_empty() const {
  for (int i = 0; i < size(); i++) {
    if (!slots_[i].runner && slots_[i].tokens.empty()) return i;
  }
  return -1;
}

bool Pool::can_resume(int slot, size_t length) const {
  if (length == 0) return true;
  return length == slots_[slot].tokens.size() ? slots_[slot].is_whole : memory_->can_rewind(slot, length);
}

Pool::Undo Pool::undo_limits(int slot, bool is_alone) const {
  if (memory_->rewinds_within_batch()) return {SIZE_MAX, SIZE_MAX};
  // Beside another sequence a state may be moved without its snapshots, and there is room for one mark.
  if (!is_alone || !can_mark_) return {0, 0};
  // A mark would miss a rollback that is still to be done.
  return {rollback_tokens_, slots_[slot].may_be_rolling_back ? rollback_tokens_ : SIZE_MAX};
}

void Pool::expect_draft(int slot, size_t tokens) {
  if (tokens > rollback_tokens_) mark_.emplace(kv_, slot, kv_.length(slot), kv_.length(slot));
}

void Pool::cut(int index, size_t length) {
  mark_.reset();  // after a failed batch
  Slot& slot = slots_[index];
  slot.is_whole = can_resume(index, length);
  memory_->cut(index, length);
  slot.tokens.resize(length);
  slot.durable = std::min(slot.durable, length);
  slot.saved = std::min(slot.saved, length);
  if (slot.newest.length > length) slot.newest = {};
}

void Pool::share(int from, int to, size_t length) {
  const Tokens& tokens = slots_[from].tokens;
  slots_[to].tokens.assign(tokens.begin(), tokens.begin() + length);
  slots_[to].is_whole = !memory_->needs_checkpoints();
  memory_->share(from, to, length);
}

bool Pool::load_cells(int slot, const State& cells, size_t length) {
  if (!kv_.append(slot, cells, length)) return false;
  follow_runner(slot, length);
  slots_[slot].is_whole = !memory_->needs_checkpoints();
  return true;
}

bool Pool::load_checkpoint(int slot, const Checkpoint& checkpoint) {
  if (!memory_->load_checkpoint(slot, *checkpoint.state, checkpoint.length)) {
    cut(slot, 0);
    return false;
  }
  follow_runner(slot, checkpoint.length);
  slots_[slot].is_whole = true;
  slots_[slot].newest = checkpoint;
  return true;
}

void Pool::note_decoded(int slot, size_t count) {
  size_t& accepted = slots_[slot].runner->evaluated;
  const size_t before = kv_.length(slot), rejected = before + count - accepted;
  decoded += count;
  kv_.note_added(slot, count);
  slots_[slot].may_be_rolling_back = rejected > 0 && rejected <= rollback_tokens_;
  if (rejected > rollback_tokens_) {
    kv_.take_recurrent_state(slot, mark_.value());
    accepted = before;
  }
  mark_.reset();
  kv_.truncate(slot, accepted);
  follow_runner(slot, accepted);
}

void Pool::follow_runner(int slot, size_t length) {
  Tokens& held = slots_[slot].tokens;
  const Tokens& text = slots_[slot].runner->tokens;
  held.insert(held.end(), text.begin() + held.size(), text.begin() + length);
}

bool Pool::is_consistent() const {
  for (int i = 0; i < size(); i++) {
    const Slot& slot = slots_[i];
    const size_t length = slot.tokens.size();
    if (length != kv_.length(i) || slot.newest.length > length) return false;
    if (slot.is_whole && cut_point(slot.tokens, length) == length && !kv_.ends_at(i, length)) return false;
    const Sequence* runner = slot.runner;
    if (!runner) continue;
    if (runner->slot != i || common_prefix(slot.tokens, runner->tokens) != length || runner->pending() == 0)
      return false;
    if (!runner->is_restoring && (runner->evaluated != length || !slot.is_whole)) return false;
  }
  return kv_.is_consistent();
}

}  // namespace llamaloop
