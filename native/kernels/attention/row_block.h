// Attends a block of rows (query heads of tokens) of one key head, in two passes over the cache.
//
// The first pass finds each row's scores and their greatest. The second rounds the weights to a grid that
// this greatest fixes, and sums integers. Neither a maximum nor an integer sum depends on its order, so a
// row's result is the same in any batch, on any number of threads, and wherever its cells lie.
#pragma once

#include "ggml.h"
#include "staging.h"

namespace llamaloop::kernels {
namespace {

// What a token's mask says of one tile.
struct Sight {
  uint64_t cells;
  const Half* biases;  // null unless a cell that it sees has one
};

// An integer sum past 32 bits: `low` is right but for overflow, and `high` sums the terms' upper halves.
template <class Isa>
struct WideSum {
  typename Isa::Words low;
  typename Isa::Ints high;

  ALWAYS_INLINE void add(typename Isa::Ints terms) { low += typename Isa::Words(terms), high += terms >> 16; }
  ALWAYS_INLINE void add(const WideSum& other) { low += other.low, high += other.high; }
  // How the terms were grouped shows in `high`, until this has carried the rest into it.
  ALWAYS_INLINE void carry() {
    high += typename Isa::Ints((low - (typename Isa::Words(high) << 16)) >> 16);
    low &= 0xffff;
  }
};

template <class Isa>
class RowBlock {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  using Sum = WideSum<Isa>;
  using Lines = const Words (*)[2];
  static constexpr int kLanes = Isa::kLanes, kStrip = 2 * kLanes;
  // Finite, so that a row that has seen nothing needs no special case.
  static constexpr float kLowestScore = -3e38f;
  // The greatest weight in the denominator; and in the numerator, with 16 bits that are yet to be rounded
  // off.
  static constexpr float kWholeWeight = 0x1p27f, kWholeTerm = 32600 * 0x1p16f;

  struct Row {
    Floats top_scores, top_terms;  // a term is a weight times its value's step; both are logarithms
    Sum weights;
    float query_step, top, term_factor;
    const Sight* sights;
  };

 public:
  // `soft_cap` is in the scores' base of 2, or 0.
  struct Shape {
    int key_size, value_size, most_rows;
    float soft_cap;
  };

  static size_t bytes(const Shape& shape) {
    return shape.most_rows * (sizeof(Row) + 2 * shape.key_size + sizeof(Sum) * shape.value_size / kLanes);
  }

  RowBlock(const Shape& shape, char* memory, int count)
      : shape_(shape),
        count_(count),
        sums_per_row_(shape.value_size / kLanes),
        rows_(reinterpret_cast<Row*>(memory)),
        sums_(reinterpret_cast<Sum*>(rows_ + shape.most_rows)),
        queries_(reinterpret_cast<int32_t*>(sums_ + shape.most_rows * sums_per_row_)) {}

  void begin(int row, const float* query, float scale, const Sight* sights) const {
    const float step = Rounding<Isa>::query(query, shape_.key_size, queries_ + row * shape_.key_size / 2);
    rows_[row] =
        Row{splat<Floats>(kLowestScore), splat<Floats>(kLowestScore), Sum{}, step * scale, 0, 0, sights};
    std::memset(static_cast<void*>(sums_ + row * sums_per_row_), 0, sizeof(Sum) * sums_per_row_);
  }

  // `scores` has a tile's worth for each row. Half as much memory as the lines have is fetched from `ahead`.
  void score(int tile, Lines keys, const TileScales& scales, float* scores, const void* ahead) const {
    for_seeing_rows(tile, [&](auto rows, int first) {
      score_rows<rows.value>(first, tile, keys, scales, scores, static_cast<const Words*>(ahead));
    });
  }

  // Takes in the greatest scores of the same rows over other tiles.
  void raise_tops(const RowBlock& other) const {
    for (int i = 0; i < count_; ++i) {
      rows_[i].top_scores = greater(rows_[i].top_scores, other.rows_[i].top_scores);
      rows_[i].top_terms = greater(rows_[i].top_terms, other.rows_[i].top_terms);
    }
  }

  void fix_grids(const RowBlock& with_tops) const {
    for (int i = 0; i < count_; ++i) {
      const Row& tops = with_tops.rows_[i];
      rows_[i].top = greatest_lane(tops.top_scores);
      rows_[i].term_factor = kWholeTerm * __builtin_exp2f(rows_[i].top - greatest_lane(tops.top_terms));
    }
  }

  void weigh(int tile, Lines values, const TileScales& scales, const float* scores, const void* ahead) const {
    for_seeing_rows(tile, [&](auto rows, int first) {
      weigh_rows<rows.value>(first, values, scales, scores, static_cast<const Words*>(ahead));
    });
  }

  void add_sums(const RowBlock& other) const {
    for (int i = 0; i < count_; ++i) rows_[i].weights.add(other.rows_[i].weights);
    for (int i = 0; i < count_ * sums_per_row_; ++i) sums_[i].add(other.sums_[i]);
  }

  // A sink is a score with no value.
  void finish(int index, float sink, float* result) const {
    Row& row = rows_[index];
    row.weights.carry();
    int64_t weights = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      weights += row.weights.high[lane] * int64_t{65536} + row.weights.low[lane];
    const float total = weights / kWholeWeight + __builtin_exp2f(sink - row.top);
    const float step = weights == 0 ? 0 : 65536 / row.term_factor / total;
    for (int i = 0; i < sums_per_row_; ++i) {
      Sum sum = sums_[index * sums_per_row_ + i];
      sum.carry();
      store(result + i * kLanes, (Isa::to_floats(sum.high) * 65536.f + Isa::to_floats(Ints(sum.low))) * step);
    }
  }

 private:
  template <class Body>
  ALWAYS_INLINE void for_seeing_rows(int tile, Body body) const {
    for (int first = 0; first < count_; first += Isa::kTileQueries) {
      const int count = lesser(Isa::kTileQueries, count_ - first);
      uint64_t seen = 0;
      for (int i = 0; i < count; ++i) seen |= rows_[first + i].sights[tile].cells;
      if (seen) with_constant<Isa::kTileQueries>(count, [&](auto rows) { body(rows, first); });
    }
  }

  // Each row's words, one at a time, against `depth` lines.
  template <int kRows>
  static ALWAYS_INLINE void multiply(Ints (&sums)[kRows][2], const int32_t* words, Lines lines, int depth,
                                     const Words* ahead) {
    UNROLLED for (int i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = Ints{};
    _Pragma("GCC unroll 4") for (int step = 0; step < depth; ++step) {
      __builtin_prefetch(ahead + step, 0, 2);
      const Words line[] = {lines[step][0], lines[step][1]};
      UNROLLED for (int i = 0; i < kRows; ++i) {
        const Words word = Words(splat<Ints>(words[i * depth + step]));
        UNROLLED for (int half = 0; half < 2; ++half) sums[i][half] =
            Isa::dot2(sums[i][half], line[half], word);
      }
    }
  }

  // The arithmetic on floats has one copy, so that no other can be compiled to round otherwise.
  __attribute__((noinline)) void scale_scores(Row& row, int tile, const TileScales& scales,
                                              float* scores) const {
    const Sight sight = row.sights[tile];
    Floats top_scores = row.top_scores, top_terms = row.top_terms;
    Words lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = 1 << lane;
    UNROLLED for (int cell = 0; cell < kTileCells; cell += kLanes) {
      Floats score =
          Isa::to_floats(load<Ints>(scores + cell)) * (load<Floats>(scales.keys + cell) * row.query_step);
      if (__builtin_expect(shape_.soft_cap != 0, 0)) score = capped(score);
      score = unfused(score);
      if (__builtin_expect(sight.biases != nullptr, 0))
        score += Isa::from_halves(sight.biases + cell) * kLog2E;
      if (~sight.cells)
        score = (lanes & uint32_t(sight.cells >> cell)) != 0 ? score : splat<Floats>(-__builtin_inff());
      store(scores + cell, score);
      top_scores = greater(top_scores, score);
      top_terms = greater(top_terms, score + load<Floats>(scales.value_logs + cell));
    }
    row.top_scores = top_scores, row.top_terms = top_terms;
  }

  ALWAYS_INLINE Floats capped(Floats score) const {
    const Floats decay =
        power_of_two<Isa>(Floats(Words(score) | 0x80000000) * (2 * kLog2E / shape_.soft_cap));
    return Floats(Words((1.f - decay) / (1.f + decay) * shape_.soft_cap) | (Words(score) & 0x80000000));
  }

  template <int kRows>
  __attribute__((noinline)) void score_rows(int first, int tile, Lines keys, const TileScales& scales,
                                            float* scores, const Words* ahead) const {
    const int depth = shape_.key_size / 2;
    scores += first * kTileCells;
    for (int cell = 0; cell < kTileCells; cell += kStrip, keys += depth, ahead += depth) {
      Ints sums[kRows][2];
      multiply(sums, queries_ + first * depth, keys, depth, ahead);
      UNROLLED for (int i = 0; i < 2 * kRows; ++i)
          store(scores + i / 2 * kTileCells + cell + i % 2 * kLanes, sums[i / 2][i % 2]);
    }
    for (int i = 0; i < kRows; ++i) scale_scores(rows_[first + i], tile, scales, scores + i * kTileCells);
  }

  // Rounding to the nearest would drop every small weight, which in a long text are much of the whole.
  // So each is rounded up with the right odds, and its own last bits are the dice.
  static __attribute__((noinline)) void round_weights(Row& row, const TileScales& scales, const float* scores,
                                                      int32_t* words) {
    Ints total{};
    UNROLLED for (int strip = 0; strip < kTileCells; strip += kStrip) {
      Words terms[2];
      UNROLLED for (int half = 0; half < 2; ++half) {
        const int cell = strip + half * kLanes;
        __builtin_prefetch(scores + cell + 16 * kTileCells);
        const Floats weight = power_of_two<Isa>(load<Floats>(scores + cell) - row.top);
        total += __builtin_convertvector(weight * kWholeWeight, Ints);
        const Floats term = weight * (load<Floats>(scales.values + cell) * row.term_factor);
        terms[half] = Words(__builtin_convertvector(term, Ints)) + (Words(weight) & 0xffff);
      }
      store(words + strip / 2, terms[0] >> 16 | (terms[1] & 0xffff0000));
    }
    row.weights.add(total);
  }

  template <int kRows>
  __attribute__((noinline)) void weigh_rows(int first, Lines values, const TileScales& scales,
                                            const float* scores, const Words* ahead) const {
    constexpr int kDepth = kTileCells / 2;
    alignas(kCacheLine) int32_t weights[kRows * kDepth];
    for (int i = 0; i < kRows; ++i)
      round_weights(rows_[first + i], scales, scores + (first + i) * kTileCells, weights + i * kDepth);
    for (int column = 0; column < sums_per_row_; column += 2, values += kDepth, ahead += kDepth) {
      Ints sums[kRows][2];
      multiply(sums, weights, values, kDepth, ahead);
      UNROLLED for (int i = 0; i < 2 * kRows; ++i) sums_[(first + i / 2) * sums_per_row_ + column + i % 2]
          .add(sums[i / 2][i % 2]);
    }
  }

  const Shape shape_;
  const int count_, sums_per_row_;
  Row* const rows_;
  Sum* const sums_;
  int32_t* const queries_;
};

}  // namespace
}  // namespace llamaloop::kernels
