// Rounds queries, keys and values to 16-bit integers, two to a word, which holds elements that lie a vector
// apart. Each head of a token is rounded by its own scale, so it becomes the same integers wherever it lies.
#pragma once

#include "../isa/vector.h"

namespace llamaloop::kernels {
namespace {

// A cell's steps are powers of two. A rounded cell has no room beside its integers, so the lowest bits of a
// key's first words spell both exponents, highest digit first: the key's in the low halves, and the value's
// in the high ones.
constexpr int kExponentBits = 6, kExponentBias = 40;
constexpr uint32_t kExponentDigits = 0x00010001;

template <class Isa>
class Rounding {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes, kStrip = 2 * kLanes;
  // Queries and keys are no longer than this. Their products then cannot overflow, and an outlier costs the
  // other elements no more than it must.
  static constexpr float kLength = 32000;
  // Values are no larger than this, so that a tile's sum with 15-bit weights fits 32.
  static constexpr float kLargestValue = 1024;

 public:
  // Returns what a step is worth.
  static float query(const float* from, int size, int32_t* words) {
    const float step = greater(length(from, size), 1e-15f) / kLength;
    round(from, size, 1 / step, words);
    return step;
  }

  // May work in place.
  static void cell(const Half* key, int key_size, const Half* value, int value_size, void* key_words,
                   void* value_words) {
    Floats largest{};
    for (int d = 0; d < value_size; d += kLanes)
      largest = greater(largest, Floats(Words(floats_at<Isa>(value + d)) & 0x7fffffff));
    const uint32_t key_exponent = exponent_above(length(key, key_size) / kLength);
    const uint32_t value_exponent = exponent_above(greatest_lane(largest) / kLargestValue);
    round(key, key_size, inverse_step(key_exponent), key_words);
    round(value, value_size, inverse_step(value_exponent), value_words);
    for (int i = 0; i < kExponentBits; ++i) {
      uint32_t& word = static_cast<uint32_t*>(key_words)[i];
      word ^= (word ^ (key_exponent | value_exponent << 16) >> (kExponentBits - 1 - i)) & kExponentDigits;
    }
  }

 private:
  template <class Element>
  static ALWAYS_INLINE float length(const Element* from, int size) {
    Floats squares{};
    for (int d = 0; d < size; d += kLanes)
      squares = Isa::fused(floats_at<Isa>(from + d), floats_at<Isa>(from + d), squares);
    return __builtin_sqrtf(across(narrowed(squares, kAdd), kAdd)[0]);
  }

  static ALWAYS_INLINE uint32_t exponent_above(float least) {
    const int exponent = int(load<uint32_t>(&least) >> 23 & 255) - 126 + kExponentBias;
    return lesser(greater(exponent, 0), (1 << kExponentBits) - 1);
  }

  static ALWAYS_INLINE float inverse_step(uint32_t exponent) {
    const uint32_t bits = (127 + kExponentBias - exponent) << 23;
    return load<float>(&bits);
  }

  template <class Element>
  static ALWAYS_INLINE void round(const Element* from, int size, float inverse, void* words) {
    const auto rounded = [&](int d) {
      return Words(Isa::fused(floats_at<Isa>(from + d), splat<Floats>(inverse), splat<Floats>(kRounder)));
    };
    for (int d = 0; d < size; d += kStrip)
      store(static_cast<Half*>(words) + d, (rounded(d) & 0xffff) | rounded(d + kLanes) << 16);
  }
};

}  // namespace
}  // namespace llamaloop::kernels
