// Attends to whole tiles of the cache as two small matrix products, for the tokens that see much of a
// tile. They share one conversion of its keys and values. What it leaves pending, the sparse pass takes.
#pragma once

#include "task.h"

namespace llamaloop::kernels {
namespace {

// Writes `size` lines of kTileCells: line d holds element d of each cell's key.
inline void transpose_keys(const Half* keys, size_t stride, int size, Half* lines) {
  for (int cell = 0; cell < kTileCells; cell += 16) {
    for (int d = 0; d < size; d += 8) {
      __m256i rows[8], mixed[8];
      UNROLLED for (int i = 0; i < 8; ++i) {
        const Half* key = keys + (cell + i) * stride + d;
        rows[i] = _mm256_set_m128i(load<__m128i>(key + 8 * stride), load<__m128i>(key));
      }
      // Three perfect shuffles transpose the 8 by 8 matrix in each half of the vectors.
      UNROLLED for (int round = 0; round < 3; ++round) {
        UNROLLED for (int i = 0; i < 4; ++i) {
          mixed[2 * i] = _mm256_unpacklo_epi16(rows[i], rows[i + 4]);
          mixed[2 * i + 1] = _mm256_unpackhi_epi16(rows[i], rows[i + 4]);
        }
        UNROLLED for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
      }
      UNROLLED for (int i = 0; i < 8; ++i) store(lines + (d + i) * kTileCells + cell, rows[i]);
    }
  }
}

template <class Isa>
class DensePass {
  using Floats = typename Isa::Floats;
  static constexpr int kStrip = 2 * Isa::kLanes, kQueries = Isa::kTileQueries;
  // Measured in cells of the sparse pass: what a whole tile costs here for each row, and once to convert.
  static constexpr int kRowCost = 16, kTileCost = 80;

  template <class Element>
  struct Matrix {
    const Element* data;
    size_t stride;
  };

  struct Member {
    int token;
    bool biased;  // whether its mask is anything but zeros in this tile
  };

 public:
  static size_t scratch_bytes(int key_size, int value_size, int tokens) {
    return kTileCells * (sizeof(float) * (kQueries + key_size + value_size) + sizeof(Half) * key_size) +
           whole_lines(sizeof(Member) * tokens);
  }

  DensePass(const Task& task, char* scratch)
      : task_(task),
        scores_(reinterpret_cast<float*>(scratch)),
        keys_(scores_ + kTileCells * kQueries),
        values_(keys_ + kTileCells * task.keys.head_size),
        transposed_(reinterpret_cast<Half*>(values_ + kTileCells * task.values.head_size)),
        members_(reinterpret_cast<Member*>(transposed_ + kTileCells * task.keys.head_size)) {}

  void run() {
    for (int tile = 0; tile < task_.tiles; ++tile) {
      cell_ = task_.first_cell(tile);
      if (cell_ + kTileCells > task_.cells || !choose_members(tile)) continue;
      for (int head = 0; head < task_.heads; ++head) {
        const bool last = head + 1 == task_.heads;
        const int64_t next_cell = task_.first_cell(tile + last);
        const int next_head = task_.first_head + (last ? 0 : head + 1);
        next_keys_ = task_.keys.at(next_cell, next_head);
        next_values_ = task_.values.at(next_cell, next_head);
        attend(head);
      }
      for (int i = 0; i < member_count_; ++i) task_.pending_in(tile, members_[i].token) = 0;
    }
  }

 private:
  bool choose_members(int tile) {
    member_count_ = 0;
    int savings = 0;
    CellSet seen_by_all = ~CellSet{0};
    for (int token = 0; token < task_.tokens; ++token) {
      const CellSet seen = task_.pending_in(tile, token);
      const int saving = __builtin_popcountll(seen) - kRowCost;
      if (saving <= 0) continue;
      savings += saving * task_.group;
      seen_by_all &= seen;
      __m256i bits{};
      for (int i = 0; i < kTileCells; i += 16) bits |= load<__m256i>(task_.mask_of(token) + cell_ + i);
      members_[member_count_++] = {token, !_mm256_testz_si256(bits, bits)};
    }
    // A weight of zero does not cancel infinity, and another sequence's cell must never reach this one.
    return savings > kTileCost && is_finite(task_.keys, ~seen_by_all) &&
           is_finite(task_.values, ~seen_by_all);
  }

  bool is_finite(const Cache& cache, CellSet cells) const {
    using Halves = VectorOf<int16_t, 16>::Type;
    constexpr int16_t kExponent = 0x7c00;
    Halves found{};
    for (; cells; cells &= cells - 1) {
      for (int head = 0; head < task_.heads; ++head) {
        const Half* at = cache.at(cell_ + __builtin_ctzll(cells), task_.first_head + head);
        for (int d = 0; d < cache.head_size; d += 16)
          found |= (load<Halves>(at + d) & kExponent) == kExponent;
      }
    }
    return _mm256_testz_si256(__m256i(found), __m256i(found));
  }

  void attend(int head) {
    const int key_size = task_.keys.head_size, value_size = task_.values.head_size;
    transpose_keys(task_.keys.at(cell_, task_.first_head + head), task_.keys.cell_stride / sizeof(Half),
                   key_size, transposed_);
    const Matrix<Half> keys{transposed_, kTileCells};
    const Matrix<Half> values{task_.values.at(cell_, task_.first_head + head),
                              task_.values.cell_stride / sizeof(Half)};
    // A lone tile of rows converts as it reads; several share one conversion.
    if (member_count_ * task_.group <= kQueries) {
      attend_rows(head, keys, values);
    } else {
      attend_rows(head, widen(keys, key_size, kTileCells, keys_),
                  widen(values, kTileCells, value_size, values_));
    }
  }

  static Matrix<float> widen(Matrix<Half> from, int lines, int width, float* to) {
    for (int line = 0; line < lines; ++line) {
      for (int i = 0; i < width; i += kStrip) {
        UNROLLED for (int half = 0; half < kStrip; half += Isa::kLanes) {
          store(to + line * width + i + half, read(from.data + line * from.stride + i + half));
        }
      }
    }
    return {to, size_t(width)};
  }

  template <class Element>
  void attend_rows(int head, Matrix<Element> keys, Matrix<Element> values) {
    const int rows = member_count_ * task_.group;
    // Even shares: a last tile of one or two rows would wait on its own additions.
    for (int first = 0, tiles = divide_up(rows, kQueries); tiles > 0; --tiles) {
      const int count = divide_up(rows - first, tiles);
      with_constant<kQueries>(count, [&](auto size) { attend_tile<size.value>(head, first, keys, values); });
      first += count;
    }
  }

  template <int kRows, class Element>
  __attribute__((noinline)) void attend_tile(int head, int first, Matrix<Element> keys,
                                             Matrix<Element> values) {
    Row* rows[kRows];
    const Member* members[kRows];
    float *queries[kRows], *scores[kRows], *outputs[kRows];
    for (int i = 0, member = first / task_.group, within = first % task_.group; i < kRows; ++i) {
      members[i] = &members_[member];
      rows[i] = &task_.row(head, members[i]->token, within);
      queries[i] = rows[i]->query();
      outputs[i] = rows[i]->output();
      scores[i] = scores_ + i * kTileCells;
      if (++within == task_.group) within = 0, ++member;
    }

    for (int column = 0; column < kTileCells; column += kStrip) {
      multiply<false>(queries, keys, task_.keys.head_size, column, scores, [](int) {});
    }
    for (int i = 0; i < kRows; ++i) weigh(*rows[i], *members[i], scores[i]);
    for (int column = 0; column < task_.values.head_size; column += kStrip) {
      // Cells lie too far apart for the hardware to guess the next head's, so fetch them along the way.
      const char* next_keys = reinterpret_cast<const char*>(next_keys_ + column);
      const char* next_values = reinterpret_cast<const char*>(next_values_ + column);
      const size_t key_stride = task_.keys.cell_stride, value_stride = task_.values.cell_stride;
      if (first == 0) {
        multiply<true>(scores, values, kTileCells, column, outputs, [=](int cell) {
          __builtin_prefetch(next_keys + cell * key_stride, 0, 2);
          __builtin_prefetch(next_values + cell * value_stride, 0, 2);
        });
      } else {
        multiply<true>(scores, values, kTileCells, column, outputs, [](int) {});
      }
    }
  }

  void weigh(Row& row, const Member& member, float* scores) const {
    const Half* mask = task_.mask_of(member.token) + cell_;
    for (int i = 0; member.biased && i < kTileCells; i += Isa::kLanes) {
      store(scores + i, read(scores + i) + read(mask + i) * kLog2E);
    }
    row.weigh<Isa, kTileCells>(scores);
  }

  // One strip of columns of `left` times `right`, stored in or added to `results`.
  template <bool kAdds, int kRows, class Element, class EachStep>
  static ALWAYS_INLINE void multiply(float* const (&left)[kRows], Matrix<Element> right, int depth,
                                     int column, float* const (&results)[kRows], EachStep each_step) {
    Floats sums[kRows][2];
    UNROLLED for (int i = 0; i < 2 * kRows; ++i) {
      sums[i / 2][i % 2] = kAdds ? read(results[i / 2] + column + i % 2 * Isa::kLanes) : Floats{};
    }
    const Element* line = right.data + column;
    _Pragma("GCC unroll 2") for (int step = 0; step < depth; ++step, line += right.stride) {
      each_step(step);
      const Floats strip[] = {read(line), read(line + Isa::kLanes)};
      UNROLLED for (int i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] += strip[i % 2] * left[i / 2][step];
    }
    UNROLLED for (int i = 0; i < 2 * kRows; ++i) {
      store(results[i / 2] + column + i % 2 * Isa::kLanes, sums[i / 2][i % 2]);
    }
  }

  static ALWAYS_INLINE Floats read(const float* from) { return load<Floats>(from); }
  static ALWAYS_INLINE Floats read(const Half* from) { return Isa::from_halves(from); }

  const Task& task_;
  float *const scores_, *const keys_, *const values_;
  Half* const transposed_;
  Member* const members_;
  int member_count_ = 0;
  int64_t cell_ = 0;  // the first of the current tile
  const Half *next_keys_ = nullptr, *next_values_ = nullptr;
};

}  // namespace
}  // namespace llamaloop::kernels
