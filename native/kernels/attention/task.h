// What the attention passes share: the operands, one task's part of them, and the running softmax.
#pragma once

#include "../isa/vector.h"
#include "ggml.h"

namespace llamaloop::kernels {
namespace {

// The cache is read in tiles of this many cells, so that one word says which of them a token sees.
constexpr int kTileCells = 64;
using CellSet = uint64_t;

// Minus infinity: the mask of a cell that a token does not see.
constexpr Half kHidden = 0xfc00;

// Scores are kept in base 2, which saves a multiplication in every exponential.
constexpr float kLog2E = 1.44269504f;
// Finite, so that a row that has seen nothing yet needs no special case.
constexpr float kLowestScore = -3e38f;

// 2 to the power of x, for x up to 0, within 3e-6. Tiny results are zero, because subnormals are slow.
template <class Isa>
ALWAYS_INLINE typename Isa::Floats power_of_two(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x + kRounder, f = x - (shifted - kRounder);
  const Floats power = 1.f + f * (0.69312419f + f * (0.24024099f + f * (0.05590642f + f * 0.00958285f)));
  return Floats((Words(power) + (Words(shifted) << 23)) & ~Words(x < -64.f));
}

struct Cache {
  const char* data;
  size_t cell_stride, head_stride;
  int head_size;

  explicit Cache(const ggml_tensor* tensor)
      : data(static_cast<const char*>(tensor->data)),
        cell_stride(tensor->nb[1]),
        head_stride(tensor->nb[2]),
        head_size(tensor->ne[0]) {}

  const Half* at(int64_t cell, int head) const {
    return reinterpret_cast<const Half*>(data + cell * cell_stride + head * head_stride);
  }
};

// One query head of one token, part-way through the cache. In memory its scaled query follows, and then
// its weighted sum of values.
struct alignas(kCacheLine) Row {
  Narrow::Floats weights;  // their total is the softmax's denominator
  float top;               // the greatest score so far; a weight is 2 ** (score - top)
  int key_size, value_size;

  float* query() { return reinterpret_cast<float*>(this + 1); }
  float* output() { return query() + key_size; }

  ALWAYS_INLINE void raise_top(float score) {
    if (!(score > top)) return;
    const Narrow::Floats shrink = power_of_two<Narrow>(splat<Narrow::Floats>(top - score));
    top = score;
    weights *= shrink;
    for (float *at = output(), *end = at + value_size; at < end; at += Narrow::kLanes) {
      store(at, load<Narrow::Floats>(at) * shrink);
    }
  }

  // Turns scores into weights, in place.
  template <class Isa, int kCount>
  ALWAYS_INLINE void weigh(float* scores) {
    using Floats = typename Isa::Floats;
    Floats greatest = load<Floats>(scores), total{};
    UNROLLED for (int i = Isa::kLanes; i < kCount; i += Isa::kLanes) {
      greatest = greater(greatest, load<Floats>(scores + i));
    }
    raise_top(greatest_lane(greatest));
    const float reference = top;
    UNROLLED for (int i = 0; i < kCount; i += Isa::kLanes) {
      const Floats weight = power_of_two<Isa>(load<Floats>(scores + i) - reference);
      store(scores + i, weight);
      total += weight;
    }
    weights += narrowed(total, kAdd);
  }
};

// Some tokens, against some key heads, over every `tile_step`-th tile of the cache.
struct Task {
  Cache keys, values;
  const ggml_tensor* mask;
  int64_t cells;
  int group;  // query heads for each key head
  int first_token, tokens;
  int first_head, heads;
  int first_tile, tile_step, tiles;
  char* rows;
  size_t row_bytes;
  CellSet* pending;  // by tile, then token: the cells that a token sees and has not attended to yet

  int64_t first_cell(int tile) const { return int64_t{first_tile + tile * tile_step} * kTileCells; }

  CellSet& pending_in(int tile, int token) const { return pending[size_t(tile) * tokens + token]; }

  Row& row(int head, int token, int member) const {
    return *reinterpret_cast<Row*>(rows + ((head * tokens + token) * group + member) * row_bytes);
  }

  const Half* mask_of(int token) const {
    return reinterpret_cast<const Half*>(static_cast<const char*>(mask->data) +
                                         (first_token + token) * mask->nb[1]);
  }
};

}  // namespace
}  // namespace llamaloop::kernels
