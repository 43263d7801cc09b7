// The two forms in which a tile reads a block of weights. Both answer for one of a panel's two vectors.
#pragma once

#include "formats.h"

namespace llamaloop::kernels {
namespace {

constexpr int kPanelVectors = 2;

// As it lies in the model's buffer; unpacked in registers at each use.
template <class Isa, class Format>
struct PackedBlock {
  using Dot = typename Isa::template Dot<Format>;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr bool kStaged = false;

  uint32_t words[Format::kWords][kPanelVectors][Isa::kLanes];
  uint8_t factors[Format::kFactors][kPanelVectors][Isa::kLanes * Format::kFactorBytes];

  struct Reader {
    const PackedBlock& block;
    int vector;
    ALWAYS_INLINE Words operator()(int word) const { return load<Words>(block.words[word][vector]); }
    ALWAYS_INLINE Words factor_bits(int which) const {
      return Isa::template widened<Format::kFactorBytes>(block.factors[which][vector]);
    }
    static ALWAYS_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
      return Isa::look_up(table, indices);
    }
  };

  ALWAYS_INLINE typename Dot::Line line(int vector, int group, int line) const {
    return Dot::line(Format::line(Reader{*this, vector}, group, line));
  }

  ALWAYS_INLINE typename Dot::Sum scale(int vector, int group) const {
    return Dot::template scale<!Format::kHasMinimums>(Format::scales(Reader{*this, vector}, group),
                                                      group % 4);
  }

  ALWAYS_INLINE Floats factor(int vector) const {
    // The table of a format with an exponent holds doubled values.
    if constexpr (Format::kFactorBytes == 1) return Floats(Reader{*this, vector}.factor_bits(0) << 23) * 0.5f;
    return Isa::from_halves(factors[0][vector]);
  }

  ALWAYS_INLINE Floats minimum(int vector, int group) const {
    const Floats second = Isa::from_halves(factors[1][vector]);
    if constexpr (Format::kHasScales) {
      const auto pick = [group](Words bytes) { return Isa::to_floats(Ints(bytes >> group % 4 * 8 & 255)); };
      const Reader word{*this, vector};
      const Floats stored = pick(Format::minimums(word, group)) * second;
      if constexpr (Format::kCentre == 0) return stored;
      return stored - pick(Format::scales(word, group)) * (factor(vector) * float{Format::kCentre});
    } else {
      return -second - factor(vector) * float{Format::kCentre};
    }
  }
};

// Unpacked once into a thread's scratch memory, for many tokens to share.
template <class Isa, class Format>
struct StagedBlock {
  using Dot = typename Isa::template Dot<Format>;
  using Floats = typename Isa::Floats;
  static constexpr bool kStaged = true;

  struct Group {
    typename Dot::Line lines[Format::kLines][kPanelVectors];
    typename Dot::Sum scales[kPanelVectors];  // or the crossed starts: no format has both
  } groups[Format::kGroups];
  // The block's factor, then the minimum of each group.
  Floats floats[1 + (Format::kHasMinimums ? Format::kGroups : 0)][kPanelVectors];

  void unpack(const PackedBlock<Isa, Format>& __restrict packed) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      floats[0][vector] = packed.factor(vector);
      UNROLLED for (int group = 0; group < Format::kGroups; ++group) {
        UNROLLED for (int line = 0; line < Format::kLines; ++line) {
          groups[group].lines[line][vector] = packed.line(vector, group, line);
        }
        if constexpr (Dot::kCrosses) {
          static_assert(!Format::kHasScales);
          typename Dot::Sum start{};
          UNROLLED for (const auto& line : groups[group].lines) start -= Dot::surplus(line[vector]);
          groups[group].scales[vector] = start;
        }
        if constexpr (Format::kHasScales) groups[group].scales[vector] = packed.scale(vector, group);
        if constexpr (Format::kHasMinimums) floats[1 + group][vector] = packed.minimum(vector, group);
      }
    }
  }

  ALWAYS_INLINE auto line(int vector, int group, int line) const { return groups[group].lines[line][vector]; }
  ALWAYS_INLINE auto scale(int vector, int group) const { return groups[group].scales[vector]; }
  ALWAYS_INLINE auto crossed_start(int vector) const { return groups[0].scales[vector]; }
  ALWAYS_INLINE Floats factor(int vector) const { return floats[0][vector]; }
  ALWAYS_INLINE Floats minimum(int vector, int group) const { return floats[1 + group][vector]; }
};

}  // namespace
}  // namespace llamaloop::kernels
