#pragma once

#include <deque>

#include "engine/cache/pool.h"
#include "engine/cache/tier.h"

namespace llamaloop {

// A stored block, and the length that loading it brings a text to.
struct Fetch {
  Block block;
  Tier* tier;
  size_t length;
};

// The way to the longest start of a prompt that needs no evaluating.
struct Route {
  size_t length = 0;
  int slot = -1;              // the closest slot,
  size_t matched = 0;         // how many of its tokens are the prompt's,
  size_t kept = 0;            // and how many of their cells are used
  std::deque<Fetch> fetches;  // what follows those: cells, and then a checkpoint
  StatePtr checkpoint;        // or one that a slot holds
  size_t known = 0;           // how far cells were found, with a checkpoint or without
  bool differs = false;       // whether the stored text goes on otherwise there
};

// Never covers the prompt's last token, whose logits are needed. Faster tiers come first.
Route find_route(const Pool& pool, const std::vector<Tier*>& tiers, const Hash& key, const Tokens& prompt,
                 bool may_share);

}  // namespace llamaloop
