#include "engine/cache/tier.h"

namespace llamaloop {
namespace {

bool contains(const Block& longer, const Block& shorter) {
  return longer.kind == Block::Kind::kCells && shorter.kind == Block::Kind::kCells &&
         common_prefix(longer.tokens, shorter.tokens) == shorter.tokens.size();
}

}  // namespace

bool Tier::keep(const Block& block, UseTime used, const std::function<StatePtr()>& save) {
  if (has(block)) return touch(block, used), false;
  if (!accepts_writes()) return false;
  const std::vector<Block> others = siblings(block);
  for (const Block& other : others) {
    if (contains(other, block)) return touch(other, used), false;
  }
  StatePtr state = save();
  if (!state || state->size > cap_bytes || !write(block, std::move(state), used)) return true;
  for (const Block& other : others) {
    if (contains(block, other)) remove(other);
  }
  return true;
}

}  // namespace llamaloop
