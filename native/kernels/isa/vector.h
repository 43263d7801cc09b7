// Vector types, and the operations that the compiler can write for any width.
//
// This header and those of product/ and attention/ are compiled once for each instruction set. They keep
// everything in an unnamed namespace, and instantiate no function of the standard library, so that no
// code crosses from one set to another at link time.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))
// Marks loops whose indices must be constants, for arrays to stay in registers and shifts to be immediate.
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif

namespace llamaloop::kernels {
namespace {

constexpr int kCacheLine = 64;

using Half = uint16_t;

template <class Element, int kLanes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * kLanes)));
};

template <int kCount>
struct Vectors {
  static constexpr int kLanes = kCount;
  using Words = typename VectorOf<uint32_t, kLanes>::Type;
  using Ints = typename VectorOf<int32_t, kLanes>::Type;
  using Floats = typename VectorOf<float, kLanes>::Type;

  static ALWAYS_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
  static ALWAYS_INLINE Floats to_floats(Floats floats) { return floats; }
};

template <class Vector>
ALWAYS_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
ALWAYS_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class Vector, class Element>
ALWAYS_INLINE Vector splat(Element element) {
  return element - Vector{};  // subtracting zero folds away even for floats; adding it does not
}

template <class T>
ALWAYS_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
ALWAYS_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

constexpr size_t whole_lines(size_t bytes) { return divide_up(bytes, kCacheLine) * kCacheLine; }

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body` with `count`, between 1 and kMost, as a Constant.
template <int kMost, class Body>
ALWAYS_INLINE void with_constant(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

// Every instruction set here includes AVX2, and uses these vectors where width gains nothing.
struct Narrow : Vectors<8> {
  static ALWAYS_INLINE Floats from_halves(const void* halves) {
    __m128i loaded = load<__m128i>(halves);
    asm("" : "+x"(loaded));  // on Zen, converting from a register takes two cycles and from memory three
    return _mm256_cvtph_ps(loaded);
  }

  // One unsigned integer of `kBytes` into each lane.
  template <int kBytes>
  static ALWAYS_INLINE Words widened(const void* from) {
    if constexpr (kBytes == 1) return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
    return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }

  static ALWAYS_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
  }
};

// Combines the lanes of a vector with `combine`, leaving the result in all of them.
template <class Combine>
ALWAYS_INLINE Narrow::Floats across(Narrow::Floats lanes, Combine combine) {
  lanes = combine(lanes, _mm256_permute2f128_ps(lanes, lanes, 1));
  lanes = combine(lanes, _mm256_permute_ps(lanes, 0x4e));
  return combine(lanes, _mm256_permute_ps(lanes, 0xb1));
}

// Combines the halves of a vector that is twice as wide.
template <class Floats, class Combine>
ALWAYS_INLINE Narrow::Floats narrowed(Floats wide, Combine combine) {
  const char* parts = reinterpret_cast<const char*>(&wide);
  if constexpr (sizeof wide == sizeof(Narrow::Floats)) {
    return wide;
  } else {
    return combine(load<Narrow::Floats>(parts), load<Narrow::Floats>(parts + sizeof wide / 2));
  }
}

template <class Floats>
ALWAYS_INLINE float greatest_lane(Floats lanes) {
  const auto combine = [](Narrow::Floats a, Narrow::Floats b) { return _mm256_max_ps(a, b); };
  return across(narrowed(lanes, combine), combine)[0];
}

constexpr auto kAdd = [](Narrow::Floats a, Narrow::Floats b) { return a + b; };

}  // namespace
}  // namespace llamaloop::kernels
