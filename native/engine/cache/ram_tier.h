#pragma once

#include <map>

#include "engine/cache/tier.h"

namespace llamaloop {

class RamTier : public Tier {
 public:
  using Tier::Tier;

  size_t bytes() const { return bytes_; }
  StatePtr find(const Block& block) const;

  bool has(const Block& block) override { return find(block) != nullptr; }
  std::vector<Block> siblings(const Block& block) override;
  std::future<StatePtr> read(const Block& block) override;
  void touch(const Block& block, UseTime used) override;
  void remove(const Block& block) override;
  bool write(const Block& block, StatePtr state, UseTime used) override;

 private:
  struct Entry {
    Block block;
    StatePtr state;
    UseTime rank;
  };

  std::map<std::pair<Hash, Hash>, Entry> entries_;  // by parent and name
  size_t bytes_ = 0;
};

}  // namespace llamaloop
