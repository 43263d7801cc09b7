#include "../product/product.h"
#include "vnni_dot.h"

namespace llamaloop::kernels {
namespace {

struct AvxVnni : Narrow {
  static constexpr int kTileTokens = 4;
  static constexpr int kStagedTileTokens = 4, kLeastStagedTokens = 16, kSpanBytes = 512 << 10;
  static constexpr bool kStreamsPastL2 = false;

  template <class Format>
  using Dot = VnniDot<AvxVnni>;

  static ALWAYS_INLINE Ints dot4(Ints sums, Words unsigned_bytes, Ints signed_bytes) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(unsigned_bytes), __m256i(signed_bytes)));
  }
};

}  // namespace

const InstructionSet kAvxVnni{"avx-vnni", kPanelVectors * AvxVnni::kLanes, multiply<AvxVnni>, attend_avx2,
                              compute_layer_avx2};

}  // namespace llamaloop::kernels
