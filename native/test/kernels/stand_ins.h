// Scalar versions of the intrinsics that the VNNI tables use, forced in ahead of those tables' sources.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace {

template <class Vector>
__attribute__((noinline)) Vector emulate_dpbusd(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  for (unsigned i = 0; i < sizeof sums; ++i) {
    reinterpret_cast<int32_t*>(&sums)[i / 4] +=
        reinterpret_cast<uint8_t*>(&unsigned_bytes)[i] * reinterpret_cast<int8_t*>(&signed_bytes)[i];
  }
  return sums;
}

[[maybe_unused]] __attribute__((noinline)) __m512 emulate_maskz_cvtph(uint16_t mask, __m256i halves) {
  __m512 floats{};
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) floats[i] = _cvtsh_ss(reinterpret_cast<uint16_t*>(&halves)[i]);
  }
  return floats;
}

}  // namespace

#define _mm256_dpbusd_avx_epi32 emulate_dpbusd<__m256i>
#define _mm512_dpbusd_epi32 emulate_dpbusd<__m512i>
#define _mm512_maskz_cvtph_ps emulate_maskz_cvtph

#define kAvxVnni kEmulatedAvxVnni
#define kAvx512Vnni kEmulatedAvx512Vnni

// Unrolling would only lengthen the build.
#define UNROLLED
