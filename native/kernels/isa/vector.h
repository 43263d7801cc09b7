// Vector types, and the operations that the compiler can write for any width.
//
// This header and those of product/, attention/ and layers/ are compiled once for each instruction set. They
// keep everything in an unnamed namespace, and instantiate no function of the standard library, so that no
// code crosses from one set to another at link time.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "ggml.h"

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

template <class Element>
ALWAYS_INLINE Element* row_of(const ggml_tensor* tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
  return reinterpret_cast<Element*>(static_cast<char*>(tensor->data) + i1 * tensor->nb[1] +
                                    i2 * tensor->nb[2] + i3 * tensor->nb[3]);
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

  static ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

  // Stops the compiler from regrouping a chain of additions, which spills every product to the stack.
  static ALWAYS_INLINE Ints in_order(__m256i sum) {
    asm volatile("" : "+x"(sum));
    return Ints(sum);
  }

  // Adds the two products of each lane's 16-bit halves.
  static ALWAYS_INLINE Ints dot2(Ints sums, Words a, Words b) {
    return in_order(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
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

template <class Isa>
ALWAYS_INLINE typename Isa::Floats floats_at(const float* from) {
  return load<typename Isa::Floats>(from);
}

template <class Isa>
ALWAYS_INLINE typename Isa::Floats floats_at(const Half* from) {
  return Isa::from_halves(from);
}

template <class Isa>
ALWAYS_INLINE typename Isa::Floats floats_at(const ggml_bf16_t* from) {
  return typename Isa::Floats(Isa::template widened<2>(from) << 16);
}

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

template <int kFirst, class Vector, int... kLane>
ALWAYS_INLINE Vector every_other(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, typename Vectors<sizeof...(kLane)>::Words{(2 * kLane + kFirst)...});
#endif
}

// Every second lane of `a` and then of `b`, starting at `kFirst`.
template <int kFirst, class Vector>
ALWAYS_INLINE Vector every_other(Vector a, Vector b) {
  return every_other<kFirst>(a, b, std::make_integer_sequence<int, sizeof a / 4>());
}

template <class Vector, int kLanes>
ALWAYS_INLINE void transpose(Vector (&vectors)[kLanes]) {
  UNROLLED for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vector dealt[kLanes];
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      dealt[i] = every_other<0>(vectors[2 * i], vectors[2 * i + 1]);
      dealt[i + kLanes / 2] = every_other<1>(vectors[2 * i], vectors[2 * i + 1]);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) vectors[i] = dealt[i];
  }
}

// Keeps the compiler from fusing the product that made `value` with a later sum in only some places.
template <class Floats>
ALWAYS_INLINE Floats unfused(Floats value) {
#ifndef __AVX512F__
  if constexpr (sizeof value > sizeof(__m256)) {
    asm("" : "+m"(value));
  } else
#endif
    asm("" : "+v"(value));
  return value;
}

constexpr float kLog2E = 1.44269504f;
// Adding it leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// 2 to the power of x, for x up to 0, within 3e-6. Tiny results are zero, because subnormals are slow.
template <class Isa>
ALWAYS_INLINE typename Isa::Floats power_of_two(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  const Floats shifted = x + kRounder, f = x - (shifted - kRounder);
  const Floats power = 1.f + f * (0.69312419f + f * (0.24024099f + f * (0.05590642f + f * 0.00958285f)));
  return x < -64.f ? Floats{} : Floats(Words(power) + (Words(shifted) << 23));
}

}  // namespace
}  // namespace llamaloop::kernels
