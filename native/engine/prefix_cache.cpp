#include "engine/prefix_cache.h"

#include <algorithm>

namespace llamaloop {
namespace {

// Fewer tokens than this are quicker to evaluate again than to wait for, save or restore.
constexpr size_t kWorthwhileTokens = 32;
// Copying a token's cache is at least this much cheaper than evaluating it.
constexpr size_t kCopiesPerEvaluation = 16;
// Attention spans idle cells too, so beyond this many they move to RAM.
constexpr size_t kMostIdleCells = 2048;
// Room for its reply that admission grants a sequence. Past it, the youngest may be swapped out.
constexpr size_t kReplyCells = 64;

size_t cells_wanted(const Sequence& sequence, size_t evaluated) {
  return sequence.tokens.size() - evaluated + std::min(sequence.room(), kReplyCells);
}

}  // namespace

PrefixCache::PrefixCache(const Model& model, const Vocabulary& vocabulary, Reuse reuse, size_t ram_bytes)
    : model_(model),
      vocabulary_(vocabulary),
      reuse_(reuse),
      can_rewind_(model.rewind == Rewind::kAnywhere),
      kv_(model),
      snapshots_(ram_bytes, can_rewind_),
      slots_(model.slots) {}

PrefixMatch PrefixCache::usable_match(const Sequence& sequence, const Tokens& cached) const {
  const Tokens& prompt = sequence.tokens;
  PrefixMatch match =
      reuse_ == Reuse::kShared ? match_text(vocabulary_, prompt, cached) : match_ids(prompt, cached);
  // Another spelling can be longer, and must not use up the reply's room.
  if (match.cached + sequence.tokens.size() + kReplyCells > match.prompt + model_.context_tokens) {
    match.prompt = match.cached = match.identical;
  }
  return can_rewind_ || match.cached == cached.size() ? match : PrefixMatch{};
}

PrefixCache::Source PrefixCache::best_resident(const Sequence& sequence) const {
  Source best;
  for (int i = 0; i < model_.slots; i++) {
    const Slot& slot = slots_[i];
    if (slot.scope != sequence.request.scope) continue;
    if (slot.runner && (reuse_ != Reuse::kShared || !can_rewind_)) continue;
    const PrefixMatch match = usable_match(sequence, slot.tokens);
    // Among equals, the shortest has the least to lose.
    const bool is_better = match.prompt != best.match.prompt
                               ? match.prompt > best.match.prompt
                               : best.slot >= 0 && slot.tokens.size() < slots_[best.slot].tokens.size();
    if (is_better) best = {match, i, {}};
  }
  return best;
}

PrefixCache::Source PrefixCache::best_snapshot(const Sequence& sequence) const {
  Source best;
  for (const Snapshot& snapshot : snapshots_.all()) {
    if (snapshot.scope != sequence.request.scope) continue;
    const PrefixMatch match = usable_match(sequence, snapshot.tokens);
    if (match.prompt > best.match.prompt) best = {match, -1, snapshot};
  }
  return best;
}

bool PrefixCache::prefix_is_coming(const Sequence& sequence, size_t reusable) const {
  return reuse_ == Reuse::kShared && std::any_of(slots_.begin(), slots_.end(), [&](const Slot& slot) {
           const Sequence* leader = slot.runner;
           if (!leader || leader->was_prefilled || slot.scope != sequence.request.scope) return false;
           size_t shared = match_ids(sequence.tokens, leader->tokens).prompt;
           if (!can_rewind_) {
             const auto& stops = leader->request.checkpoints;
             const auto after = std::upper_bound(stops.begin(), stops.end(), shared);
             shared = after == stops.begin() ? 0 : after[-1];
           }
           return shared > leader->evaluated && shared >= reusable + kWorthwhileTokens;
         });
}

bool PrefixCache::fits(const Sequence& sequence, const Source& source) const {
  std::vector<int> kept = running_slots();
  if (kept.empty()) return true;
  if (kept.size() == slots_.size()) return false;
  size_t wanted = cells_wanted(sequence, source.match.prompt);
  for (int slot : kept) wanted += cells_wanted(*slots_[slot].runner, slots_[slot].runner->evaluated);
  if (source.slot < 0)
    return kv_.cells_of(kept) + wanted + source.snapshot.tokens.size() <= size_t(model_.pool_tokens);
  kept.push_back(source.slot);
  const Slot& origin = slots_[source.slot];
  const size_t unused_tail =
      origin.runner ? 0 : std::min(kv_.own_cells(source.slot), origin.tokens.size() - source.match.cached);
  return kv_.cells_of(kept) - unused_tail + wanted <= size_t(model_.pool_tokens);
}

PrefixCache::Admission PrefixCache::admit(Sequence& sequence, bool may_ask_for_prefix) {
  Source source = best_resident(sequence);
  Source saved = best_snapshot(sequence);
  const size_t gain = saved.match.prompt - std::min(saved.match.prompt, source.match.prompt);
  if (gain >= kWorthwhileTokens && gain * kCopiesPerEvaluation >= saved.snapshot.tokens.size()) {
    source = std::move(saved);
  }
  if (prefix_is_coming(sequence, source.match.prompt)) return Admission::kSoon;

  Request& request = sequence.request;
  if (request.stable_prefix_is_stored && request.stable_prefix >= source.match.prompt + kWorthwhileTokens) {
    sequence.awaits_stored_prefix = sequence.update.wants_stored_prefix = may_ask_for_prefix;
    return Admission::kSoon;
  }
  if (!fits(sequence, source)) return Admission::kNoRoom;

  const Tokens& text = source.slot >= 0 ? slots_[source.slot].tokens : source.snapshot.tokens;
  const bool diverged = source.match.cached < text.size();
  const int slot = source.snapshot.state ? restore(source) : claim_slot(source);
  const PrefixMatch match = slots_[slot].tokens.empty() ? PrefixMatch{} : source.match;
  if (!sequence.was_admitted) {
    sequence.update.tally.cached = match.prompt;
    sequence.update.tally.diverged = diverged ? match.prompt : 0;
  }
  attach(sequence, slot, match);
  thin_idle_slots();
  return Admission::kPlaced;
}

int PrefixCache::claim_slot(const Source& source) {
  if (source.slot < 0) return empty_slot(-1);
  const Slot& origin = slots_[source.slot];
  const size_t length = source.match.cached;
  // A long tail is another conversation, which may come back.
  const bool keeps_origin =
      origin.runner || (reuse_ == Reuse::kShared && origin.tokens.size() - length >= kWorthwhileTokens);
  const int slot = keeps_origin ? empty_slot(source.slot) : -1;
  if (slot < 0) {
    kv_.truncate(source.slot, length);
    slots_[source.slot].tokens.resize(length);
    return source.slot;
  }
  kv_.share(source.slot, slot, length);
  slots_[slot].tokens.assign(origin.tokens.begin(), origin.tokens.begin() + length);
  return slot;
}

int PrefixCache::restore(const Source& source) {
  const Snapshot& snapshot = source.snapshot;
  snapshots_.mark_used(snapshot.state.get());
  make_room(snapshot.tokens.size());
  const int slot = empty_slot(-1);
  if (kv_.restore(slot, *snapshot.state, snapshot.tokens.size())) {
    kv_.truncate(slot, source.match.cached);
    slots_[slot].tokens.assign(snapshot.tokens.begin(), snapshot.tokens.begin() + source.match.cached);
  } else {
    snapshots_.remove(snapshot.state.get());
  }
  return slot;
}

void PrefixCache::attach(Sequence& sequence, int index, const PrefixMatch& match) {
  Slot& slot = slots_[index];
  slot.runner = &sequence;
  slot.scope = sequence.request.scope;
  sequence.slot = index;
  sequence.evaluated = match.cached;
  if (match.prompt == match.identical) return;

  // The sequence takes the cached spelling, which moves every later position.
  Tokens& tokens = sequence.tokens;
  tokens.erase(tokens.begin(), tokens.begin() + match.prompt);
  tokens.insert(tokens.begin(), slot.tokens.begin(), slot.tokens.end());
  for (size_t& checkpoint : sequence.request.checkpoints) {
    checkpoint = checkpoint < match.prompt ? 0 : checkpoint - match.prompt + match.cached;
  }
  if (sequence.request.stable_prefix > match.identical) sequence.request.stable_prefix = 0;
}

size_t PrefixCache::tokens_until_checkpoint(const Sequence& sequence) const {
  const auto& stops = sequence.request.checkpoints;
  const auto next = std::upper_bound(stops.begin(), stops.end(), sequence.evaluated);
  return can_rewind_ || reuse_ != Reuse::kShared || next == stops.end() ? sequence.pending()
                                                                        : *next - sequence.evaluated;
}

void PrefixCache::note_step(Sequence& sequence, size_t decoded) {
  Tokens& held = slots_[sequence.slot].tokens;
  kv_.note_decoded(sequence.slot, decoded);
  kv_.truncate(sequence.slot, sequence.evaluated);
  held.insert(held.end(), sequence.tokens.begin() + held.size(),
              sequence.tokens.begin() + sequence.evaluated);
  if (reuse_ == Reuse::kShared && !can_rewind_) save_checkpoint(sequence);
}

void PrefixCache::save_checkpoint(Sequence& sequence) {
  const Slot& slot = slots_[sequence.slot];
  const auto& stops = sequence.request.checkpoints;
  if (sequence.evaluated >= kWorthwhileTokens &&
      std::binary_search(stops.begin(), stops.end(), sequence.evaluated) &&
      !snapshots_.covers(slot.scope, slot.tokens)) {
    snapshots_.add({slot.scope, slot.tokens, kv_.save(sequence.slot, sequence.evaluated)});
  }
  if (sequence.evaluated == sequence.request.stable_prefix) hand_over_stable_prefix(sequence);
}

void PrefixCache::hand_over_stable_prefix(Sequence& sequence) {
  Request& request = sequence.request;
  if (request.stable_prefix == 0 || request.stable_prefix_is_stored ||
      sequence.evaluated < request.stable_prefix)
    return;
  sequence.update.prefix_to_store = kv_.save(sequence.slot, request.stable_prefix);
  request.stable_prefix = 0;
}

void PrefixCache::adopt_stored_prefix(Sequence& sequence, std::shared_ptr<const State> state) {
  Request& request = sequence.request;
  const Tokens prefix(sequence.tokens.begin(), sequence.tokens.begin() + request.stable_prefix);
  // A prefix that could not be read is stored again once it has been evaluated.
  if (state) request.stable_prefix = 0;
  request.stable_prefix_is_stored = sequence.awaits_stored_prefix = false;
  if (!snapshots_.covers(request.scope, prefix)) snapshots_.add({request.scope, prefix, std::move(state)});
}

void PrefixCache::release(Sequence& sequence, bool keep_text) {
  // Where the copy can wait until the reply is out, it does.
  if (keep_text && can_rewind_) hand_over_stable_prefix(sequence);
  Slot& slot = slots_[sequence.slot];
  slot.runner = nullptr;
  slot.last_used = ++uses_;
  if (!keep_text || reuse_ == Reuse::kNone) clear(sequence.slot);
  sequence.slot = -1;
  sequence.evaluated = 0;
}

bool PrefixCache::make_room(size_t cells) {
  while (kv_.free_cells() < cells) {
    if (!evict_oldest()) return false;
  }
  return true;
}

void PrefixCache::thin_idle_slots() {
  if (reuse_ != Reuse::kShared) return;
  const size_t running = kv_.cells_of(running_slots());
  while (used_cells() > running + kMostIdleCells && evict_oldest()) {
  }
}

int PrefixCache::empty_slot(int spared) {
  do {
    for (int i = 0; i < model_.slots; i++) {
      if (!slots_[i].runner && slots_[i].tokens.empty()) return i;
    }
  } while (evict_oldest(spared));
  return -1;
}

bool PrefixCache::evict_oldest(int spared) {
  int oldest = -1;
  for (int i = 0; i < model_.slots; i++) {
    if (i == spared || !slots_[i].is_idle()) continue;
    if (oldest < 0 || slots_[i].last_used < slots_[oldest].last_used) oldest = i;
  }
  if (oldest < 0) return false;
  const Slot& slot = slots_[oldest];
  const size_t lost = kv_.own_cells(oldest);
  if (reuse_ == Reuse::kShared && lost >= kWorthwhileTokens &&
      lost * kCopiesPerEvaluation >= slot.tokens.size() && !snapshots_.covers(slot.scope, slot.tokens)) {
    snapshots_.add({slot.scope, slot.tokens, kv_.save(oldest, slot.tokens.size())});
  }
  clear(oldest);
  return true;
}

void PrefixCache::clear(int slot) {
  kv_.truncate(slot, 0);
  slots_[slot].tokens.clear();
}

std::vector<int> PrefixCache::running_slots() const {
  std::vector<int> running;
  for (int i = 0; i < model_.slots; i++) {
    if (slots_[i].runner) running.push_back(i);
  }
  return running;
}

bool PrefixCache::is_consistent() const {
  for (int i = 0; i < model_.slots; i++) {
    const Slot& slot = slots_[i];
    if (slot.tokens.size() != kv_.length(i)) return false;
    if (!slot.runner) continue;
    if (slot.runner->slot != i || slot.runner->evaluated != slot.tokens.size() ||
        slot.runner->pending() == 0 ||
        !std::equal(slot.tokens.begin(), slot.tokens.end(), slot.runner->tokens.begin())) {
      return false;
    }
  }
  return kv_.is_consistent();
}

}  // namespace llamaloop
