#include "engine/cache/prefix_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace llamaloop {
namespace {

// Room for its reply that admission grants a sequence. Past it, the youngest may be swapped out.
constexpr size_t kReplyCells = 64;
// How long one step restores a sequence before the others get their batch.
constexpr double kRestoreMs = 100;

size_t cells_wanted(const Sequence& sequence, size_t held) {
  return sequence.tokens.size() - held + std::min(sequence.room(), kReplyCells);
}

}  // namespace

PrefixCache::PrefixCache(const Model& model, Reuse reuse, uint64_t ram_bytes, const DiskOptions& disk)
    : reuse_(reuse),
      pool_(model),
      eviction_(pool_, reuse == Reuse::kShared ? ram_bytes : 0,
                reuse == Reuse::kShared ? disk : DiskOptions{}),
      restorations_(model.slots) {}

bool PrefixCache::takes_checkpoints() const {
  return reuse_ == Reuse::kShared && pool_.memory().needs_checkpoints();
}

PrefixCache::Admission PrefixCache::admit(Sequence& sequence) {
  const std::string& cache_key = sequence.request.cache_key;
  const Hash key = hash_of(cache_key.data(), cache_key.size());
  Route route = find_route(pool_, eviction_.tiers(), key, sequence.tokens, reuse_ == Reuse::kShared);
  if (prefix_is_coming(sequence, key, route.length)) return Admission::kSoon;
  if (!fits(sequence, route)) return Admission::kNoRoom;

  if (!sequence.was_evaluated) explain(sequence, key, route);
  // Making room must not push out what is about to be loaded.
  for (const Fetch& fetch : route.fetches) fetch.tier->touch(fetch.block, UseTime::clock::now());
  sequence.slot = claim_slot(route);
  sequence.is_restoring = true;
  pool_[sequence.slot].runner = &sequence;
  pool_[sequence.slot].key = key;
  eviction_.thin(sequence.tokens.size() - route.length);
  restorations_[sequence.slot] = {std::move(route), {}};
  return Admission::kPlaced;
}

bool PrefixCache::prefix_is_coming(const Sequence& sequence, const Hash& key, size_t reusable) {
  if (reuse_ != Reuse::kShared) return false;
  for (const int slot : pool_.running()) {
    Sequence& leader = *pool_[slot].runner;
    if (leader.was_prefilled || leader.is_finished() || pool_[slot].key != key) continue;
    const size_t shared =
        cut_point(sequence.tokens, std::min({common_prefix(sequence.tokens, leader.tokens),
                                             sequence.prompt_length() - 1, leader.prompt_length() - 1}));
    if (shared <= leader.evaluated || shared < reusable + kWorthwhileTokens) continue;
    leader.add_checkpoint(shared);
    return true;
  }
  return false;
}

bool PrefixCache::fits(const Sequence& sequence, const Route& route) const {
  const std::vector<int> running = pool_.running();
  if (running.empty()) return true;
  if (running.size() == size_t(pool_.size())) return false;
  const Kv& kv = pool_.kv();
  size_t wanted = cells_wanted(sequence, route.kept) + (route.fetches.empty() ? 0 : kBlockTokens);
  for (const int slot : running) wanted += cells_wanted(*pool_[slot].runner, kv.length(slot));
  if (route.kept > 0 && pool_[route.slot].runner) wanted += pool_.memory().unshared_cells(route.kept);
  return kv.cells_of(running, route.slot, route.kept) + wanted <= pool_.capacity;
}

void PrefixCache::explain(Sequence& sequence, const Hash& key, const Route& route) {
  SeenTexts::Match seen = seen_.closest(key, sequence.tokens);
  if (route.known > seen.length) {
    const bool slot_differs = route.known == route.matched && route.known < pool_[route.slot].tokens.size();
    seen = {route.known, (route.differs || slot_differs) && route.known + 1 < sequence.tokens.size()};
  }
  Tally& tally = sequence.update.tally;
  tally.cached = std::min(route.length, sequence.prompt_length() - 1);
  tally.miss = seen.differs ? Miss::kChanged : Miss::kNone;
  tally.missed_at = seen.length;
  if (route.length + kWorthwhileTokens > seen.length) return;
  if (route.known + kWorthwhileTokens <= seen.length) {
    tally.miss = Miss::kEvicted;
    tally.missed_at = route.length;
  } else {
    tally.miss = Miss::kNoCheckpoint;
  }
  // Prompts that parted here once will again.
  if (seen.differs) sequence.add_checkpoint(seen.length);
}

// Gives a slot with the cells that the route keeps.
int PrefixCache::claim_slot(Route& route) {
  const int origin = route.slot;
  const bool is_running = origin >= 0 && pool_[origin].runner;
  if (origin < 0) return eviction_.make_slot();
  Memory& memory = pool_.memory();
  const size_t unshared = memory.unshared_cells(route.kept);
  // A long tail is another conversation, which may come back.
  const auto keeps_origin = [&] {
    const size_t length = pool_[origin].tokens.size();
    return reuse_ == Reuse::kShared && length - route.kept >= kWorthwhileTokens &&
           pool_.kv().cells_of(pool_.running(), origin, length) + unshared <= pool_.capacity;
  };
  const int slot = is_running || keeps_origin() ? eviction_.make_slot(origin) : -1;
  if (slot < 0) {
    eviction_.take_over(origin, route.kept);
    return origin;
  }
  if (memory.needs_checkpoints() && route.fetches.empty() && !route.checkpoint) {
    route.checkpoint = memory.save_checkpoint(origin, route.length);
    if (!route.checkpoint) throw std::bad_alloc();
  }
  if (!memory.has_cells() || route.kept == 0) return slot;
  eviction_.make_room(unshared, origin);
  try {
    pool_.share(origin, slot, route.kept);
  } catch (const std::exception&) {
    pool_.cut(slot, 0);
    throw;
  }
  return slot;
}

void PrefixCache::restore(Sequence& sequence) {
  const int slot = sequence.slot;
  Restoration& restoration = restorations_[slot];
  Route& route = restoration.route;
  for (const auto start = Clock::now(); !route.fetches.empty();) {
    if (milliseconds_since(start) > kRestoreMs) return;
    if (!load_next_block(slot, restoration)) return release(sequence, true);
  }
  if (route.checkpoint) {
    if (!eviction_.make_room(route.length - pool_.kv().length(slot))) return release(sequence, true);
    if (!pool_.load_checkpoint(slot, {route.length, route.checkpoint}))
      throw std::runtime_error("a checkpoint could not be restored");
  }
  sequence.evaluated = route.length;
  sequence.is_restoring = false;
  restoration = {};
}

bool PrefixCache::load_next_block(int slot, Restoration& restoration) {
  auto& fetches = restoration.route.fetches;
  const auto [block, tier, length] = std::move(fetches.front());
  fetches.pop_front();
  const StatePtr state = restoration.next.valid() ? restoration.next.get() : tier->read(block).get();
  if (!fetches.empty()) restoration.next = fetches.front().tier->read(fetches.front().block);
  if (!state) return tier->remove(block), false;

  // Cells move out of RAM, which makes room there for those that give way to them.
  const bool is_cells = block.kind == Block::Kind::kCells;
  const bool moves = is_cells && tier == &eviction_.ram() && length == block.end();
  if (moves) tier->remove(block);
  if (!eviction_.make_room(is_cells ? block.tokens.size() : length - pool_.kv().length(slot))) {
    if (moves) eviction_.ram().write(block, state, UseTime::clock::now());
    return false;
  }
  const bool is_loaded =
      is_cells ? pool_.load_cells(slot, *state, length) : pool_.load_checkpoint(slot, {length, state});
  if (!is_loaded) tier->remove(block);
  return is_loaded;
}

size_t PrefixCache::tokens_for_one_batch(const Sequence& sequence) const {
  const auto next = sequence.checkpoints.upper_bound(sequence.evaluated);
  const bool must_stop =
      takes_checkpoints() && !pool_.memory().rewinds_within_batch() && next != sequence.checkpoints.end();
  const auto first = sequence.tokens.begin() + sequence.evaluated;
  return std::find_if(first, first + (must_stop ? *next - sequence.evaluated : sequence.pending()),
                      is_image_cell) -
         first;
}

void PrefixCache::note_step(Sequence& sequence, size_t decoded) {
  const size_t before = pool_.kv().length(sequence.slot);
  sequence.was_evaluated = true;
  pool_.note_decoded(sequence.slot, decoded);
  if (!takes_checkpoints()) return;
  const auto& stops = sequence.checkpoints;
  for (auto stop = stops.upper_bound(before); stop != stops.end() && *stop <= sequence.evaluated; ++stop)
    eviction_.add_checkpoint(sequence.slot, *stop);
}

void PrefixCache::release(Sequence& sequence, bool keep_text) {
  const int index = std::exchange(sequence.slot, -1);
  Slot& slot = pool_[index];
  sequence.evaluated = 0;
  sequence.is_restoring = false;
  restorations_[index] = {};
  slot.runner = nullptr;
  if (!keep_text || reuse_ == Reuse::kNone) return pool_.cut(index, 0);
  if (const size_t whole = cut_point(slot.tokens, slot.tokens.size()); whole < slot.tokens.size())
    pool_.cut(index, whole);
  eviction_.note_release(index, sequence);
  seen_.add(slot.key, slot.tokens);
}

}  // namespace llamaloop
