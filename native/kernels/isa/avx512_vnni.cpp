#include "../attention/attention.h"
#include "../product/product.h"
#include "vnni_dot.h"

namespace llamaloop::kernels {
namespace {

struct Avx512Vnni : Vectors<16> {
  static constexpr int kTileTokens = 8, kTileQueries = 8;
  static constexpr bool kStreamsPastL2 = false;

  template <class Format>
  using Dot = VnniDot<Avx512Vnni>;

  static ALWAYS_INLINE Ints dot4(Ints sums, Words unsigned_bytes, Ints signed_bytes) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
  }

  // The unmasked form draws a false warning of an uninitialised value from GCC 12.
  static ALWAYS_INLINE Floats from_halves(const void* halves) {
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(halves));
  }
};

void attend_any_head(ggml_tensor* node, Workspace& workspace) {
  const bool fills_vectors = node->src[2]->ne[0] % (2 * Avx512Vnni::kLanes) == 0;
  (fills_vectors ? attend<Avx512Vnni> : attend_avx2)(node, workspace);
}

}  // namespace

const InstructionSet kAvx512Vnni{"avx512-vnni", kPanelVectors * Avx512Vnni::kLanes, multiply<Avx512Vnni>,
                                 attend_any_head};

}  // namespace llamaloop::kernels
