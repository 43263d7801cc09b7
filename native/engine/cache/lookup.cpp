#include "engine/cache/lookup.h"

#include <algorithm>
#include <optional>

namespace llamaloop {
namespace {

// Loading a block takes about as long as evaluating this many tokens.
constexpr size_t kLeastGain = 8;

class Lookup {
 public:
  Lookup(const Pool& pool, const std::vector<Tier*>& tiers, const Hash& key, const Tokens& prompt)
      : pool_(pool),
        tiers_(tiers),
        prompt_(prompt),
        limit_(cut_point(prompt, prompt.size() - 1)),
        key_(key),
        chain_(key, prompt) {}

  Route run(bool may_share) {
    match_slots(may_share);
    if (!may_share) return resumable_;
    const Memory& memory = pool_.memory();
    Route route = closest_;
    route.known = route.matched;
    route.kept = memory.has_cells() ? route.matched : 0;
    if (memory.has_cells()) add_stored_cells(route);
    resumable_.known = route.known;
    resumable_.differs = route.differs;
    if (memory.needs_checkpoints()) {
      end_at_checkpoint(route, memory.has_cells() ? route.known : limit_);
    } else {
      end_at(route, cut_point(prompt_, route.known));
    }
    return route.length >= resumable_.length + kLeastGain ? route : resumable_;
  }

 private:
  void match_slots(bool may_share) {
    for (int i = 0; i < pool_.size(); i++) {
      const Slot& slot = pool_[i];
      if (slot.key != key_ || (slot.runner && (!may_share || slot.runner->is_restoring))) continue;
      const size_t matched = cut_point(prompt_, std::min(common_prefix(prompt_, slot.tokens), limit_));
      // Among equals, the shortest has the least to lose.
      const auto consider = [&](Route& best) {
        const bool is_shorter = best.slot >= 0 && slot.tokens.size() < pool_[best.slot].tokens.size();
        if (matched < best.matched || (matched == best.matched && !is_shorter)) return;
        best.slot = i;
        best.matched = matched;
      };
      consider(closest_);
      if (pool_.can_resume(i, matched)) consider(resumable_);
      if (slot.newest.length <= matched && slot.newest.length > held_.length) held_ = slot.newest;
    }
    resumable_.length = resumable_.kept = resumable_.known = resumable_.matched;
  }

  Block own_block(Block::Kind kind, size_t start) const {
    return chain_.block(kind, std::min(start + kBlockTokens, prompt_.size()));
  }

  // The stored cells that take the prompt furthest past `length`, within one block.
  std::optional<Fetch> best_cells(size_t length) const {
    const Block wanted = own_block(Block::Kind::kCells, block_start(length));
    for (Tier* tier : tiers_) {
      if (tier->has(wanted)) return Fetch{wanted, tier, std::min(wanted.end(), limit_)};
    }
    std::optional<Fetch> best;
    for (Tier* tier : tiers_) {
      for (const Block& block : tier->siblings(wanted)) {
        const size_t reach = std::min(block.start + common_prefix(block.tokens, wanted.tokens), limit_);
        if (block.kind == Block::Kind::kCells && reach > (best ? best->length : length))
          best = Fetch{block, tier, reach};
      }
    }
    return best;
  }

  void add_stored_cells(Route& route) const {
    while (route.known < limit_ && (route.fetches.empty() || route.known % kBlockTokens == 0)) {
      const std::optional<Fetch> fetch = best_cells(route.known);
      if (!fetch || route.known + fetch->block.tokens.size() > pool_.capacity) return;
      route.known = fetch->length;
      route.differs = fetch->length < std::min(fetch->block.end(), limit_);
      route.fetches.push_back(*fetch);
    }
  }

  // The last stored checkpoint after `least` and up to `most`.
  std::optional<Fetch> best_checkpoint(size_t least, size_t most) const {
    std::optional<Fetch> best;
    for (size_t end = most; end > least && !best; end = block_start(end - 1)) {
      const Block wanted = own_block(Block::Kind::kCheckpoint, block_start(end - 1));
      for (Tier* tier : tiers_) {
        for (const Block& block : tier->siblings(wanted)) {
          if (block.kind == Block::Kind::kCheckpoint && block.end() <= most &&
              block.end() > (best ? best->length : least) &&
              common_prefix(block.tokens, wanted.tokens) == block.tokens.size()) {
            best = Fetch{block, tier, block.end()};
          }
        }
      }
    }
    return best;
  }

  void end_at_checkpoint(Route& route, size_t most) const {
    const std::optional<Fetch> stored = best_checkpoint(std::max(held_.length, resumable_.length), most);
    end_at(route, stored ? stored->length : held_.length);
    if (stored) route.fetches.push_back(*stored);
    if (!stored) route.checkpoint = held_.state;
  }

  static void end_at(Route& route, size_t length) {
    route.length = length;
    route.kept = std::min(route.kept, route.length);
    route.known = std::max(route.known, route.length);
    auto& fetches = route.fetches;
    while (!fetches.empty() && std::max(fetches.back().block.start, route.kept) >= route.length)
      fetches.pop_back();
    if (!fetches.empty()) fetches.back().length = route.length;
  }

  const Pool& pool_;
  const std::vector<Tier*>& tiers_;
  const Tokens& prompt_;
  const size_t limit_;
  const Hash key_;
  const Chain chain_;
  Route closest_;    // the slot with the most of the prompt's cells
  Route resumable_;  // the same among those that can go on as they are
  Checkpoint held_;  // the furthest that a slot holds
};

}  // namespace

Route find_route(const Pool& pool, const std::vector<Tier*>& tiers, const Hash& key, const Tokens& prompt,
                 bool may_share) {
  return Lookup(pool, tiers, key, prompt).run(may_share);
}

}  // namespace llamaloop
