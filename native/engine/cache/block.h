#pragma once

#include <array>
#include <filesystem>
#include <string>

#include "engine/types.h"

namespace llamaloop {

// Fewer tokens than this are quicker to evaluate again than to wait for, save or restore.
constexpr size_t kWorthwhileTokens = 32;
constexpr size_t kBlockTokens = 256;

// Not cryptographic. A chain starts from a secret of its key's, so no one can aim at another's blocks.
using Hash = std::array<uint64_t, 2>;
Hash hash_of(const void* data, size_t size);
std::string hex(const Hash& hash);

// When a text was last used. Files carry it, so every tier keeps their clock.
using UseTime = std::filesystem::file_time_type;

// Bytes of a cache, serialised by llama.cpp. They are not zeroed first.
class State {
 public:
  explicit State(size_t capacity);
  State(const State&) = delete;
  ~State();

  uint8_t* const bytes;
  size_t size;
};
using StatePtr = std::shared_ptr<const State>;

// Names what a tier stores: the cells of up to `kBlockTokens` tokens that start at a multiple of that,
// or the checkpoint after them.
struct Block {
  enum class Kind : uint32_t { kCells, kCheckpoint };

  Block(Kind kind, const Hash& parent, size_t start, Tokens tokens);

  size_t end() const { return start + tokens.size(); }
  // A block is useless without those before it, so it always counts as a little older than they are.
  UseTime rank(UseTime used) const { return used - std::chrono::microseconds(start / kBlockTokens); }

  Kind kind;
  Hash parent;  // the name of the block of cells before it, or the hash of the cache key
  size_t start;
  Tokens tokens;
  Hash name;  // the hash of the above, and so of all text that precedes it
};

// Cuts a text into blocks. The tokens must outlive it, and not change.
class Chain {
 public:
  Chain(const Hash& key, const Tokens& tokens);

  // The block that ends after `end` tokens.
  Block block(Block::Kind kind, size_t end) const;

 private:
  const Tokens& tokens_;
  std::vector<Hash> parents_;
};

inline size_t block_start(size_t position) { return position / kBlockTokens * kBlockTokens; }

size_t common_prefix(const Tokens& a, const Tokens& b);

}  // namespace llamaloop
