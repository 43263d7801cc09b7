#include "../attention/attention.h"
#include "../layers/layers.h"
#include "../product/product.h"
#include "vnni_dot.h"

namespace llamaloop::kernels {
namespace {

struct Avx512Vnni : Vectors<16> {
  static constexpr int kTileTokens = 8, kTileQueries = 8;
  // Eight would spill registers.
  static constexpr int kStagedTileTokens = 6, kLeastStagedTokens = 72, kSpanBytes = 2 << 20;
  static constexpr bool kStreamsPastL2 = false;

  template <class Format>
  using Dot = VnniDot<Avx512Vnni>;

  static ALWAYS_INLINE Ints dot4(Ints sums, Words unsigned_bytes, Ints signed_bytes) {
#ifdef __AVX512VNNI__
    // Around the intrinsic, GCC 12 copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
#else
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
#endif
  }

  static ALWAYS_INLINE Ints dot2(Ints sums, Words a, Words b) {
#ifdef __AVX512VNNI__
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#endif
  }

  static ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

  template <int kBytes>
  static ALWAYS_INLINE Words widened(const void* from) {
    if constexpr (kBytes == 1) return Words(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
    return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
  }

  static ALWAYS_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
    const auto part = load<VectorOf<uint32_t, 4>::Type>(table);
    const Words whole{part[0], part[1], part[2], part[3], part[0], part[1], part[2], part[3],
                      part[0], part[1], part[2], part[3], part[0], part[1], part[2], part[3]};
    return Words(_mm512_shuffle_epi8(__m512i(whole), __m512i(indices)));
  }

  // The unmasked form draws a false warning of an uninitialised value from GCC 12.
  static ALWAYS_INLINE Floats from_halves(const void* halves) {
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(halves));
  }
};

// Twice the products in one instruction, which not every CPU with VNNI has.
struct Bf16Dot {
  using Floats = Avx512Vnni::Floats;
  using Weight = ggml_bf16_t;
  using Input = ggml_bf16_t;
  static constexpr int kColumns = 2 * Avx512Vnni::kLanes;

#ifdef __AVX512VNNI__
  static ALWAYS_INLINE void convert(const float* from, Input* to) {
    Floats pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0"
        : "=v"(pairs)
        : "v"(load<Floats>(from)), "v"(load<Floats>(from + Avx512Vnni::kLanes)));
    store(to, pairs);
  }
  static ALWAYS_INLINE Floats read(const Weight* from) { return load<Floats>(from); }
  static ALWAYS_INLINE Floats add(Floats sum, Floats weights, Floats inputs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }
#endif
};

void multiply_any_type(ggml_tensor* node, Workspace& workspace) {
#ifdef __AVX512VNNI__
  const ggml_tensor* weights = node->src[0];
  if (weights->type == GGML_TYPE_BF16 && weights->ne[0] % Bf16Dot::kColumns == 0 &&
      __builtin_cpu_supports("avx512bf16"))
    return FloatProduct<Avx512Vnni, Bf16Dot>(node).run(workspace);
#endif
  multiply<Avx512Vnni>(node, workspace);
}

void attend_any_head(ggml_tensor* node, const CacheState& state, Workspace& workspace) {
  const bool fills_vectors = (node->src[1]->ne[0] | node->src[2]->ne[0]) % (2 * Avx512Vnni::kLanes) == 0;
  (fills_vectors ? attend<Avx512Vnni> : attend_avx2)(node, state, workspace);
}

}  // namespace

const InstructionSet kAvx512Vnni{"avx512-vnni", kPanelVectors * Avx512Vnni::kLanes, multiply_any_type,
                                 attend_any_head, compute_layer<Avx512Vnni>};

}  // namespace llamaloop::kernels
