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

[[maybe_unused]] __attribute__((noinline)) __m512i emulate_dpwssd(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 32; ++i)
    reinterpret_cast<uint32_t*>(&sums)[i / 2] +=
        reinterpret_cast<int16_t*>(&a)[i] * reinterpret_cast<int16_t*>(&b)[i];
  return sums;
}

[[maybe_unused]] __attribute__((noinline)) __m512 emulate_fmadd(__m512 a, __m512 b, __m512 sums) {
  for (int i = 0; i < 16; ++i) sums[i] = __builtin_fmaf(a[i], b[i], sums[i]);
  return sums;
}

template <class Element, class Vector>
__attribute__((noinline)) __m512i emulate_widening(uint16_t mask, Vector narrow) {
  __m512i wide{};
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) reinterpret_cast<uint32_t*>(&wide)[i] = reinterpret_cast<Element*>(&narrow)[i];
  }
  return wide;
}

[[maybe_unused]] __attribute__((noinline)) __m512i emulate_shuffle(__m512i table, __m512i indices) {
  for (int half = 0; half < 2; ++half) {
    __m256i& part = reinterpret_cast<__m256i*>(&indices)[half];
    part = _mm256_shuffle_epi8(reinterpret_cast<__m256i*>(&table)[half], part);
  }
  return indices;
}

}  // namespace

#define _mm256_dpbusd_avx_epi32 emulate_dpbusd<__m256i>
#define _mm512_dpbusd_epi32 emulate_dpbusd<__m512i>
#define _mm512_maskz_cvtph_ps emulate_maskz_cvtph

#define _mm512_maskz_cvtepu8_epi32 emulate_widening<uint8_t>
#define _mm512_maskz_cvtepu16_epi32 emulate_widening<uint16_t>
#define _mm512_dpwssd_epi32 emulate_dpwssd
#define _mm512_fmadd_ps emulate_fmadd
#define _mm512_shuffle_epi8 emulate_shuffle

#define kAvxVnni kEmulatedAvxVnni
#define kAvx512Vnni kEmulatedAvx512Vnni

// Unrolling would only lengthen the build.
#define UNROLLED
