#include <type_traits>

#include "../attention/attention.h"
#include "../layers/layers.h"
#include "../product/product.h"

namespace llamaloop::kernels {
namespace {

using Words = Narrow::Words;
using Ints = Narrow::Ints;

ALWAYS_INLINE __m256i dot2(Ints a, Ints b) { return _mm256_madd_epi16(__m256i(a), __m256i(b)); }

// Weights of up to six bits. A lane is two 16-bit sums, which may wrap on the way: centred, a whole
// group comes to at most 16 * 16 * 127 or 8 * 32 * 127, so it ends exact and is widened only once.
struct ByteDot : ByteInputs {
  using Line = Words;
  using Sum = Ints;

  static ALWAYS_INLINE Line line(Words bytes) { return bytes; }
  static ALWAYS_INLINE int32_t start(uint32_t first, uint32_t second) {
    return (first & 0xffff) | second << 16;
  }
  static ALWAYS_INLINE Ints add(Ints dots, Line line, Input input) {
    return Narrow::in_order(
        _mm256_add_epi16(__m256i(dots), _mm256_maddubs_epi16(__m256i(line), _mm256_set1_epi32(input))));
  }

  template <bool kSigned>
  static ALWAYS_INLINE Sum scale(Words bytes, int which) {
    const Words source = Words{0, 4, 8, 12, 0, 4, 8, 12} + which;
    const Words order = kSigned ? source * kEachByte : source * 0x00010001 | 0x80008000;
    const __m256i twice = _mm256_shuffle_epi8(__m256i(bytes), __m256i(order));
    return Ints(kSigned ? _mm256_srai_epi16(twice, 8) : twice);
  }
  static ALWAYS_INLINE Sum unscaled(Ints dots) { return Ints(dot2(dots, splat<Ints>(0x00010001))); }
  static ALWAYS_INLINE Sum add_scaled(Sum sum, Ints dots, Sum scale) {
    return Narrow::dot2(sum, Words(dots), Words(scale));
  }
};

// Weights of eight bits, whose byte products would saturate. Both sides are widened to 16 bits.
template <bool kCrossed>
struct WordDot {
  struct Line {
    Ints even, odd;
  };
  struct Input {
    int32_t even, odd;
  };
  using Sum = Ints;

  static ALWAYS_INLINE Line line(Words bytes) {
    return {Ints(bytes & 0x00ff00ff), Ints(_mm256_srli_epi16(__m256i(bytes), 8))};
  }
  static ALWAYS_INLINE void store_inputs(Input* lines, __m128i first, __m128i second) {
    const __m128i even_then_odd = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
    store(lines, _mm_shuffle_epi8(first, even_then_odd));
    store(lines + 2, _mm_shuffle_epi8(second, even_then_odd));
  }
  static ALWAYS_INLINE int32_t start(uint32_t first, uint32_t second) { return first + second; }
  static ALWAYS_INLINE Ints add(Ints dots, const Line& line, const Input& input) {
    dots = Narrow::dot2(dots, Words(line.even), Words(splat<Ints>(input.even)));
    return Narrow::dot2(dots, Words(line.odd), Words(splat<Ints>(input.odd)));
  }
  template <bool kSigned>
  static ALWAYS_INLINE Sum scale(Words bytes, int which) {
    return Ints(bytes << (24 - 8 * which)) >> 24;
  }
  static ALWAYS_INLINE Sum unscaled(Ints dots) { return dots; }
  static ALWAYS_INLINE Sum add_scaled(Sum sum, Ints dots, Sum scale) {
    return Ints(Words(sum) + Words(dots) * Words(scale));
  }

  // Winograd's identity trades one of the two multiplications for an addition, and stays exact:
  //     (w0 + x1) * (w1 + x0) = w0 * x0 + w1 * x1 + w0 * w1 + x0 * x1
  // The last two terms are a surplus that each side works out once, whatever it is multiplied with.
  static constexpr bool kCrosses = kCrossed;

  static ALWAYS_INLINE Ints add_crossed(Ints dots, const Line& line, const Input& input) {
    const __m256i first = _mm256_add_epi16(__m256i(line.even), _mm256_set1_epi32(input.odd));
    const __m256i second = _mm256_add_epi16(__m256i(line.odd), _mm256_set1_epi32(input.even));
    return Narrow::dot2(dots, Words(first), Words(second));
  }
  static ALWAYS_INLINE Ints surplus(const Line& line) { return Ints(dot2(line.even, line.odd)); }
  static ALWAYS_INLINE uint32_t surplus(const Input (&inputs)[8]) {
    const auto first = load<__m256>(inputs), second = load<__m256>(inputs + 4);
    const Words lanes = Words(
        dot2(Ints(_mm256_shuffle_ps(first, second, 0x88)), Ints(_mm256_shuffle_ps(first, second, 0xdd))));
    return Words(
        across(Narrow::Floats(lanes), [](auto a, auto b) { return Narrow::Floats(Words(a) + Words(b)); }))[0];
  }
};

struct Avx2 : Narrow {
  static constexpr int kTileTokens = 4, kTileQueries = 4;
  static constexpr int kStagedTileTokens = 4, kLeastStagedTokens = 16, kSpanBytes = 512 << 10;
  static constexpr bool kStreamsPastL2 = true;  // 7% to 10% faster for one token on Zen

  template <class Format>
  using Dot = std::conditional_t<Format::kBits == 8, WordDot<!Format::kHasScales>, ByteDot>;
};

}  // namespace

void attend_avx2(ggml_tensor* node, const CacheState& state, Workspace& workspace) {
  attend<Avx2>(node, state, workspace);
}

void compute_layer_avx2(ggml_tensor* node, Workspace& workspace) { compute_layer<Avx2>(node, workspace); }

const InstructionSet kAvx2{"avx2", kPanelVectors * Avx2::kLanes, multiply<Avx2>, attend_avx2,
                           compute_layer_avx2};

}  // namespace llamaloop::kernels
