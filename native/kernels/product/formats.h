// One unpacker for each weight format. They read packed blocks, which have one row in each lane.
//
// A block has groups, a group has lines, and a line has four consecutive weights of each row as unsigned
// bytes. A weight is
//     factor(0) * scale(group) * (byte - kCentre) - minimum(group)
// where only formats with several groups have scales, and only those with two factors have minimums.
#pragma once

#include "../block_layout.h"
#include "../isa/vector.h"

namespace llamaloop::kernels {
namespace {

template <class Words>
ALWAYS_INLINE Words nibbles(Words words, int which) {
  return words >> 4 * which & 15 * kEachByte;
}

// Moves `count` bits of each byte from position `from` to just above the low nibble.
template <class Words>
ALWAYS_INLINE Words high_bits(Words words, int from, int count) {
  return (from < 4 ? words << (4 - from) : words >> (from - 4)) & (((1 << count) - 1) << 4) * kEachByte;
}

template <const BlockLayout& kBlock, int kBitCount, int kGroupCount, int kLineCount, int kCentreValue>
struct Format {
  static constexpr ggml_type kType = kBlock.type;
  static constexpr int kWords = kBlock.words, kFactors = kBlock.factors;
  static constexpr int kBits = kBitCount, kGroups = kGroupCount, kLines = kLineCount, kCentre = kCentreValue;
  static constexpr int kValues = 4 * kLines * kGroups;
  static constexpr bool kHasScales = kGroups > 1, kHasMinimums = kFactors > 1;
  // After this many groups, `line` repeats its shifts.
  static constexpr int kPeriod = !kHasScales ? 1 : kBits == 4 ? 2 : 8;
};

struct Q4_0 : Format<kQ4_0, 4, 1, 8, 8> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return nibbles(word(line % 4), line / 4);
  }
};

struct Q5_0 : Format<kQ5_0, 5, 1, 8, 16> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return nibbles(word(1 + line % 4), line / 4) | high_bits(word(0), line, 1);
  }
};

struct Q8_0 : Format<kQ8_0, 8, 1, 8, 128> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return word(line) ^ 128 * kEachByte;
  }
};

// Q4_K and Q5_K start with three words that hold eight scales and eight minimums of six bits.
// These return four of them as bytes: that of `group` is byte `group % 4`.
struct SixBitScales {
  template <class Block>
  static ALWAYS_INLINE auto scales(Block word, int group) {
    return field(word, group, 0);
  }

  template <class Block>
  static ALWAYS_INLINE auto minimums(Block word, int group) {
    return field(word, group, 1);
  }

  template <class Block>
  static ALWAYS_INLINE auto field(Block word, int group, int which) {
    return group < 4 ? word(which) & 63 * kEachByte : nibbles(word(2), which) | high_bits(word(which), 6, 2);
  }
};

struct Q4_K : Format<kQ4_K, 4, 8, 8, 0>, SixBitScales {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int group, int line) {
    return nibbles(word(3 + group / 2 * 8 + line), group % 2);
  }
};

// The format itself has no centre. Giving it one keeps a group's sums within 16 bits.
struct Q5_K : Format<kQ5_K, 5, 8, 8, 16>, SixBitScales {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int group, int line) {
    return nibbles(word(11 + group / 2 * 8 + line), group % 2) | high_bits(word(3 + line), group, 1);
  }
};

struct Q6_K : Format<kQ6_K, 6, 16, 4, 32> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int group, int line) {
    const int half = group / 8, quarter = group / 2 % 4, column = group % 2 * 4 + line;
    const auto part = [&](int which) { return word(kQ6_KParts[half][which] + column); };
    if (quarter < 3) return part(quarter) & 63 * kEachByte;
    return (part(0) >> 6 & 3 * kEachByte) | (part(1) >> 4 & 12 * kEachByte) | high_bits(part(2), 6, 2);
  }

  template <class Block>
  static ALWAYS_INLINE auto scales(Block word, int group) {
    return word(48 + group / 4);
  }
};

template <class Body>
void with_format(ggml_type type, Body body) {
  const auto among = [&](auto... formats) { ((type == formats.kType ? body(formats) : void()), ...); };
  among(Q4_0{}, Q5_0{}, Q8_0{}, Q4_K{}, Q5_K{}, Q6_K{});
}

}  // namespace
}  // namespace llamaloop::kernels
