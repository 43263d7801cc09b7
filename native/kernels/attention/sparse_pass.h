// Attends one token at a time to exactly the cells it sees, straight from the cache. This suits a lone
// query, which waits for memory, and sequences whose cells lie scattered among those of others.
#pragma once

#include "task.h"

namespace llamaloop::kernels {
namespace {

class SparsePass {
  using Floats = Narrow::Floats;
  static constexpr int kLanes = Narrow::kLanes, kCells = kLanes;

  struct Batch {
    int64_t cells[kCells];  // a short batch repeats its first cell, with no weight
    int count;
  };

 public:
  static size_t scratch_bytes(int query_heads) { return whole_lines(query_heads * sizeof(Floats)); }

  SparsePass(const Task& task, char* scratch) : task_(task), scores_(reinterpret_cast<float*>(scratch)) {}

  void run() const {
    const bool by_lines = (task_.keys.head_size | task_.values.head_size) % (kCacheLine / sizeof(Half)) == 0;
    for (int token = 0; token < task_.tokens; ++token) {
      int tile = 0;
      for (Batch batch = take(token, tile), next; batch.count > 0; batch = next) {
        next = take(token, tile);
        const Batch& ahead = next.count > 0 ? next : batch;
        by_lines ? attend<4>(token, batch, ahead) : attend<2>(token, batch, ahead);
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

  // The cells of a batch in one cache, and those that the next batch will read there.
  struct Cells {
    const Half *now[kCells], *next[kCells];
    size_t head_stride;

    Cells(const Cache& cache, int head, const Batch& batch, const Batch& later)
        : head_stride(cache.head_stride / sizeof(Half)) {
      for (int i = 0; i < kCells; ++i)
        now[i] = cache.at(batch.cells[i], head), next[i] = cache.at(later.cells[i], head);
    }

    // Calls `body(cell, j, vector)` for `kRun` vectors of each cell in turn, a cache line if possible: the
    // cells often share one set of the L1 cache, and would evict each other between visits.
    template <int kRun, class Body>
    ALWAYS_INLINE void read(size_t offset, Body body) const {
      UNROLLED for (int cell = 0; cell < kCells; ++cell) {
        __builtin_prefetch(next[cell] + offset, 0, 2);
        UNROLLED for (int j = 0; j < kRun; ++j)
            body(cell, j, Narrow::from_halves(now[cell] + offset + j * kLanes));
      }
    }
  };

  template <class Body>
  ALWAYS_INLINE void for_each_row(int token, Body body) const {
    float* scores = scores_;
    for (int head = 0; head < task_.heads; ++head) {
      for (int member = 0; member < task_.group; ++member, scores += kCells)
        body(task_.row(head, token, member), head, scores);
    }
  }

  // Each stage covers all heads, so that cells are read from start to end and latencies overlap.
  template <int kRun>
  __attribute__((noinline)) void attend(int token, const Batch& batch, const Batch& next) const {
    Half mask[kCells];
    for (int i = 0; i < kCells; ++i)
      mask[i] = i < batch.count ? task_.mask_of(token)[batch.cells[i]] : kHidden;
    const Floats bias = Narrow::from_halves(mask) * kLog2E;
    const int key_size = task_.keys.head_size, value_size = task_.values.head_size;
    const Cells keys(task_.keys, task_.first_head, batch, next),
        values(task_.values, task_.first_head, batch, next);

    for_each_row(token, [&](Row& row, int head, float* scores) {
      Floats dots[kCells] = {};
      for (int d = 0; d < key_size; d += kRun * kLanes) {
        keys.read<kRun>(head * keys.head_stride + d, [&](int cell, int j, Floats key) {
          dots[cell] += key * load<Floats>(row.query() + d + j * kLanes);
        });
      }
      store(scores, totals(dots) + bias);
    });
    for_each_row(token, [](Row& row, int, float* scores) { row.weigh<Narrow, kCells>(scores); });
    for_each_row(token, [&](Row& row, int head, const float* weights) {
      float* output = row.query() + key_size;
      for (int d = 0; d < value_size; d += kRun * kLanes) {
        Floats sums[kRun];
        UNROLLED for (int j = 0; j < kRun; ++j) sums[j] = load<Floats>(output + d + j * kLanes);
        values.read<kRun>(head * values.head_stride + d,
                          [&](int cell, int j, Floats value) { sums[j] += value * weights[cell]; });
        UNROLLED for (int j = 0; j < kRun; ++j) store(output + d + j * kLanes, sums[j]);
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
