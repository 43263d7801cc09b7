// Lays a tile of rounded cells out as the lines that a block of rows multiplies.
#pragma once

#include "../instruction_set.h"
#include "rounding.h"

namespace llamaloop::kernels {
namespace {

// One head's keys or values in a tile.
struct Cells {
  const char* first;
  size_t stride;
  // Memory to fetch for later, in step with reading these: cells lie too far apart for the hardware to guess.
  const char* next;
  size_t next_stride, next_element_bytes;

  template <class Words>
  ALWAYS_INLINE Words read(int cell, int element) const {
    __builtin_prefetch(next + cell * next_stride + element * next_element_bytes, 0, 2);
    return load<Words>(first + cell * stride + element * sizeof(Half));
  }
};

// What one step of each cell's integers is worth.
struct alignas(kCacheLine) TileScales {
  float keys[kTileCells], values[kTileCells], value_logs[kTileCells];
};

template <class Isa>
class Staging {
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = Isa::kLanes, kStrip = 2 * kLanes;

 public:
  // For each strip of cells, `size / 2` lines of two vectors, with one cell in each lane.
  static __attribute__((noinline)) void keys(const Cells cells, int size, Words (*lines)[2],
                                             TileScales& scales) {
    for (int first = 0; first < kTileCells; first += kLanes) {
      Words(*const strip)[2] = lines + first / kStrip * size / 2;
      const int half = first / kLanes % 2;
      for (int d = 0; d < size; d += kStrip) {
        Words square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = cells.read<Words>(first + i, d);
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) strip[d / 2 + i][half] = square[i];
      }
      Words exponents{};
      UNROLLED for (int i = 0; i < kExponentBits; ++i) exponents =
          exponents << 1 | (strip[i][half] & kExponentDigits);
      const Ints key_logs = Ints(exponents & 0xffff) - kExponentBias,
                 value_logs = Ints(exponents >> 16) - kExponentBias;
      store(scales.keys + first, (key_logs + 127) << 23);
      store(scales.values + first, (value_logs + 127) << 23);
      store(scales.value_logs + first, Isa::to_floats(value_logs));
    }
  }

  // For each strip of elements, a line for each pair of cells, which lie a vector apart.
  static __attribute__((noinline)) void values(const Cells cells, int size, Words (*lines)[2]) {
    for (int line = 0; line < kTileCells / 2; ++line) {
      const int cell = line / kLanes * kStrip + line % kLanes;
      for (int d = 0; d < size; d += kStrip) {
        const Words low = cells.read<Words>(cell, d), high = cells.read<Words>(cell + kLanes, d);
        Words(&pair)[2] = lines[d / kStrip * kTileCells / 2 + line];
        pair[0] = (low & 0xffff) | high << 16;
        pair[1] = low >> 16 | (high & 0xffff0000);
      }
    }
  }
};

}  // namespace
}  // namespace llamaloop::kernels
