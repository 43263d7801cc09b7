// Attends one token at a time to exactly the cells it sees, straight from the cache. This suits a lone
// query, which waits for memory, and sequences whose cells lie scattered among those of others.
#pragma once

#include "task.h"

namespace llamaloop::kernels {
namespace {

class SparsePass {
  using Floats = Narrow::Floats;
  static constexpr int kCells = Narrow::kLanes;

  struct Batch {
    int64_t cells[kCells];  // a short batch repeats its first cell, with no weight
    int count;
  };

 public:
  static size_t scratch_bytes(int query_heads) { return whole_lines(query_heads * sizeof(Floats)); }

  SparsePass(const Task& task, char* scratch) : task_(task), scores_(reinterpret_cast<float*>(scratch)) {}

  void run() const {
    for (int token = 0; token < task_.tokens; ++token) {
      int tile = 0;
      for (Batch batch = take(token, tile), next; batch.count > 0; batch = next) {
        next = take(token, tile);
        attend(token, batch, next.count > 0 ? next : batch);
      }
    }
  }

 private:
  Batch take(int token, int& tile) const {
    Batch batch{};
    while (batch.count < kCells && tile < task_.tiles) {
      CellSet& pending = task_.pending_in(tile, token);
      if (pending) {
        batch.cells[batch.count++] = task_.first_cell(tile) + __builtin_ctzll(pending);
        pending &= pending - 1;
      } else {
        ++tile;
      }
    }
    for (int i = batch.count; i < kCells; ++i) batch.cells[i] = batch.cells[0];
    return batch;
  }

  // Calls `body(row, scores, cells)` for each query head, where `cells` points at its key head in the
  // batch's cells. Heads go innermost, so that each cell is read from start to end, and meanwhile the same
  // part of the `later` cache's `next` cells is fetched.
  template <class Body>
  ALWAYS_INLINE void sweep(int token, const Cache& cache, const Batch& batch, const Cache& later,
                           const Batch& next, Body body) const {
    float* scores = scores_;
    for (int head = 0; head < task_.heads; ++head) {
      const Half* cells[kCells];
      UNROLLED for (int i = 0; i < kCells; ++i) {
        cells[i] = cache.at(batch.cells[i], task_.first_head + head);
        const Half* ahead = later.at(next.cells[i], task_.first_head + head);
        for (int d = 0; d < later.head_size; d += kCacheLine / sizeof(Half))
          __builtin_prefetch(ahead + d, 0, 2);
      }
      for (int member = 0; member < task_.group; ++member, scores += kCells) {
        body(task_.row(head, token, member), scores, cells);
      }
    }
  }

  void attend(int token, const Batch& batch, const Batch& next) const {
    Half mask[kCells];
    for (int i = 0; i < kCells; ++i)
      mask[i] = i < batch.count ? task_.mask_of(token)[batch.cells[i]] : kHidden;
    const Floats bias = Narrow::from_halves(mask) * kLog2E;
    const int key_size = task_.keys.head_size, value_size = task_.values.head_size;

    sweep(token, task_.keys, batch, task_.values, batch,
          [&](Row& row, float* scores, const Half* const* keys) {
            Floats dots[kCells] = {};
            for (int d = 0; d < key_size; d += Narrow::kLanes) {
              const Floats query = load<Floats>(row.query() + d);
              UNROLLED for (int i = 0; i < kCells; ++i) dots[i] += query * Narrow::from_halves(keys[i] + d);
            }
            store(scores, totals(dots) + bias);
          });
    float* scores = scores_;
    for (int head = 0; head < task_.heads; ++head) {
      for (int member = 0; member < task_.group; ++member, scores += kCells) {
        task_.row(head, token, member).weigh<Narrow, kCells>(scores);
      }
    }
    sweep(token, task_.values, batch, task_.keys, next,
          [&](Row& row, float* weights, const Half* const* values) {
            Floats weight[kCells];
            UNROLLED for (int i = 0; i < kCells; ++i) weight[i] = splat<Floats>(weights[i]);
            float* output = row.output();
            for (int d = 0; d < value_size; d += Narrow::kLanes) {
              Floats sums[] = {load<Floats>(output + d), Floats{}};
              UNROLLED for (int i = 0; i < kCells; ++i) sums[i % 2] +=
                  weight[i] * Narrow::from_halves(values[i] + d);
              store(output + d, sums[0] + sums[1]);
            }
          });
  }

  // Lane i of the result is the sum of the lanes of vector i.
  static ALWAYS_INLINE Floats totals(const Floats (&vectors)[kCells]) {
    Floats pairs[4], fours[2];
    UNROLLED for (int i = 0; i < 4; ++i) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      pairs[i] = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    }
    UNROLLED for (int i = 0; i < 2; ++i) {
      const Floats a = pairs[2 * i], b = pairs[2 * i + 1];
      fours[i] = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
    }
    return _mm256_blend_ps(fours[0], fours[1], 0xf0) + _mm256_permute2f128_ps(fours[0], fours[1], 0x21);
  }

  const Task& task_;
  float* const scores_;  // by query head, then cell
};

}  // namespace
}  // namespace llamaloop::kernels
