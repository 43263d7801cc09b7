#include "engine/cache/ram_tier.h"

#include <algorithm>

namespace llamaloop {

StatePtr RamTier::find(const Block& block) const {
  const auto found = entries_.find({block.parent, block.name});
  return found == entries_.end() ? nullptr : found->second.state;
}

std::vector<Block> RamTier::siblings(const Block& block) {
  std::vector<Block> blocks;
  for (auto at = entries_.lower_bound({block.parent, {}});
       at != entries_.end() && at->first.first == block.parent; ++at) {
    blocks.push_back(at->second.block);
  }
  return blocks;
}

std::future<StatePtr> RamTier::read(const Block& block) {
  return std::async(std::launch::deferred, [state = find(block)] { return state; });
}

void RamTier::touch(const Block& block, UseTime used) {
  const auto found = entries_.find({block.parent, block.name});
  if (found != entries_.end()) found->second.rank = std::max(found->second.rank, block.rank(used));
}

void RamTier::remove(const Block& block) {
  const auto found = entries_.find({block.parent, block.name});
  if (found == entries_.end()) return;
  bytes_ -= found->second.state->size;
  entries_.erase(found);
}

bool RamTier::write(const Block& block, StatePtr state, UseTime used) {
  remove(block);
  bytes_ += state->size;
  entries_.insert({{block.parent, block.name}, {block, std::move(state), block.rank(used)}});
  while (bytes_ > cap_bytes) {
    const auto oldest = std::min_element(entries_.begin(), entries_.end(), [](const auto& a, const auto& b) {
      return a.second.rank < b.second.rank;
    });
    remove(oldest->second.block);
  }
  return has(block);
}

}  // namespace llamaloop
