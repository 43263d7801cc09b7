#pragma once

#include "../product/input.h"

namespace llamaloop::kernels {
namespace {

// The dot product of any format, for a set whose `dot4` adds four byte products to each 32-bit lane.
template <class Isa>
struct VnniDot : ByteInputs {
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  using Line = Words;
  using Sum = typename Isa::Floats;

  static ALWAYS_INLINE Line line(Words bytes) { return bytes; }
  static ALWAYS_INLINE int32_t start(uint32_t first, uint32_t second) { return first + second; }
  static ALWAYS_INLINE Ints add(Ints dots, Line line, Input input) {
    return Isa::dot4(dots, line, splat<Ints>(input));
  }

  template <bool kSigned>
  static ALWAYS_INLINE Sum scale(Words bytes, int which) {
    return Isa::to_floats(Ints(bytes << (24 - 8 * which)) >> 24);
  }
  static ALWAYS_INLINE Sum unscaled(Ints dots) { return Isa::to_floats(dots); }
  static ALWAYS_INLINE Sum add_scaled(Sum sum, Ints dots, Sum scale) { return sum + unscaled(dots) * scale; }
};

}  // namespace
}  // namespace llamaloop::kernels
