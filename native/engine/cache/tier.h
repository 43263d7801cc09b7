#pragma once

#include <functional>
#include <future>

#include "engine/cache/block.h"

namespace llamaloop {

// Where blocks go when they leave the KV cache. Past its cap, a tier drops the least recently used.
class Tier {
 public:
  explicit Tier(uint64_t cap_bytes) : cap_bytes(cap_bytes) {}
  virtual ~Tier() = default;

  virtual bool has(const Block& block) = 0;
  // All blocks with the same parent.
  virtual std::vector<Block> siblings(const Block& block) = 0;
  // Gives null if the block is gone or damaged.
  virtual std::future<StatePtr> read(const Block& block) = 0;
  virtual void touch(const Block& block, UseTime used) = 0;
  virtual void remove(const Block& block) = 0;

  // Stores `block` unless it is there, or its cells are part of a longer one. Says whether it called `save`.
  bool keep(const Block& block, UseTime used, const std::function<StatePtr()>& save);

  const uint64_t cap_bytes;

 protected:
  virtual bool accepts_writes() { return true; }
  // Says whether it took the block.
  virtual bool write(const Block& block, StatePtr state, UseTime used) = 0;
};

}  // namespace llamaloop
