#pragma once

#include "../isa/vector.h"

namespace llamaloop::kernels {
namespace {

// One token's activations for one block of weights, rounded to 8 bits over the same span as ggml does.
template <class Isa, class Format>
struct InputBlock {
  using Dot = typename Isa::template Dot<Format>;

  typename Dot::Input lines[Format::kGroups][Format::kLines];
  // A group's dot product starts from minus the centre times its inputs, which centres the weights for free.
  int32_t starts[Format::kGroups];
  float scale;
  union {
    float sums[Format::kHasMinimums ? Format::kGroups : 1];  // of each group's inputs, for its minimum
    int32_t crossed_start;
  };

  void quantize(const float* values) {
    using Floats = Narrow::Floats;
    Floats largest{};
    for (int i = 0; i < Format::kValues; i += 8) {
      largest = _mm256_max_ps(largest, Floats(load<Narrow::Words>(values + i) & 0x7fffffff));
    }
    const float magnitude = greatest_lane(largest), inverse = magnitude > 0 ? 127 / magnitude : 0;
    scale = magnitude / 127;

    for (int group = 0; group < Format::kGroups; ++group) {
      __m128i totals{};  // by position in the line
      for (int line = 0; line < Format::kLines; line += 4, values += 16) {
        __m128i rounded[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
          rounded[i] = _mm_cvtps_epi32(load<__m128>(values + 4 * i) * inverse);
          totals = _mm_add_epi32(totals, rounded[i]);
        }
        Dot::store_inputs(&lines[group][line], _mm_packs_epi32(rounded[0], rounded[1]),
                          _mm_packs_epi32(rounded[2], rounded[3]));
      }
      // Unsigned, because values that are not finite round to integers whose sums overflow.
      const auto pairs = VectorOf<uint32_t, 4>::Type(_mm_hadd_epi32(totals, totals));
      starts[group] = Dot::start(pairs[0] * -Format::kCentre, pairs[1] * -Format::kCentre);
      if constexpr (Format::kHasMinimums) sums[group] = scale * int32_t(pairs[0] + pairs[1]);
    }
    if constexpr (Dot::kCrosses) crossed_start = starts[0] - Dot::surplus(lines[0]);
  }
};

// For dot products that take a line's four inputs as the bytes of a word.
struct ByteInputs {
  using Input = int32_t;
  static constexpr bool kCrosses = false;

  // Stores four lines, given as 16-bit integers.
  static ALWAYS_INLINE void store_inputs(Input* lines, __m128i first, __m128i second) {
    store(lines, _mm_packs_epi16(first, second));
  }
};

}  // namespace
}  // namespace llamaloop::kernels
