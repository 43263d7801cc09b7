#include "engine/cache/block.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "kernels/pages.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace llamaloop {

Hash hash_of(const void* data, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return {hash.high64, hash.low64};
}

std::string hex(const Hash& hash) {
  char text[33];
  std::snprintf(text, sizeof text, "%016" PRIx64 "%016" PRIx64, hash[0], hash[1]);
  return text;
}

State::State(size_t capacity) : bytes(new uint8_t[capacity]), size(capacity) {
  kernels::prefer_huge_pages(bytes, size);
}

State::~State() { delete[] bytes; }

Block::Block(Kind kind, const Hash& parent, size_t start, Tokens from)
    : kind(kind), parent(parent), start(start), tokens(std::move(from)) {
  const Hash parts[] = {parent, hash_of(tokens.data(), tokens.size() * sizeof(Token)), {uint64_t(kind), 0}};
  name = hash_of(parts, sizeof parts);
}

Chain::Chain(const Hash& key, const Tokens& tokens) : tokens_(tokens), parents_{key} {
  for (size_t end = kBlockTokens; end < tokens.size(); end += kBlockTokens)
    parents_.push_back(block(Block::Kind::kCells, end).name);
}

Block Chain::block(Block::Kind kind, size_t end) const {
  const size_t start = block_start(end - 1);
  return {kind, parents_[start / kBlockTokens], start,
          Tokens(tokens_.begin() + start, tokens_.begin() + end)};
}

size_t common_prefix(const Tokens& a, const Tokens& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

}  // namespace llamaloop
