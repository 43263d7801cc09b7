// One unpacker for each weight format. They read packed blocks, which have one row in each lane.
//
// A block has groups, a group has lines, and a line has four consecutive weights of each row as unsigned
// bytes. A weight is
//     factor(0) * scale(group) * (byte - kCentre) - minimum(group)
// where only formats with several groups have scales, and only some have minimums.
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

template <const BlockLayout& kBlock, int kBitCount, int kGroupCount, int kLineCount, int kCentreValue,
          bool kMinimums = (kBlock.factors > 1)>
struct Format {
  static constexpr ggml_type kType = kBlock.type;
  static constexpr int kWords = kBlock.words, kFactors = kBlock.factors;
  static constexpr int kBits = kBitCount, kGroups = kGroupCount, kLines = kLineCount, kCentre = kCentreValue;
  static constexpr int kValues = 4 * kLines * kGroups;
  static constexpr bool kHasScales = kGroups > 1, kHasMinimums = kMinimums;
  static constexpr int kFactorBytes = kBlock.factor_bytes;
  // After this many groups, `line` repeats its shifts.
  static constexpr int kPeriod = !kHasScales ? 1 : kBits == 4 ? 2 : 8;
};

struct FourBitLines {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return nibbles(word(line % 4), line / 4);
  }
};

struct FiveBitLines {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return nibbles(word(1 + line % 4), line / 4) | high_bits(word(0), line, 1);
  }
};

struct Q4_0 : Format<kQ4_0, 4, 1, 8, 8>, FourBitLines {};
struct Q4_1 : Format<kQ4_1, 4, 1, 8, 0>, FourBitLines {};
struct Q5_0 : Format<kQ5_0, 5, 1, 8, 16>, FiveBitLines {};
struct Q5_1 : Format<kQ5_1, 5, 1, 8, 16>, FiveBitLines {};

// A nibble names one of sixteen values. These are raised by the format's centre.
constexpr uint8_t kDoubledFp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr uint8_t kNonLinear[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

struct Mxfp4 : Format<kMxfp4, 5, 1, 8, 12> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return word.look_up(kDoubledFp4, FourBitLines::line(word, 0, line));
  }
};

struct Iq4_nl : Format<kIq4_nl, 8, 1, 8, 128> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int, int line) {
    return word.look_up(kNonLinear, FourBitLines::line(word, 0, line));
  }
};

struct Iq4_xs : Format<kIq4_xs, 8, 8, 8, 128, false> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int group, int line) {
    return word.look_up(kNonLinear, nibbles(word(1 + 4 * group + line % 4), line / 4));
  }

  template <class Block>
  static ALWAYS_INLINE auto scales(Block word, int group) {
    return (((word(0) >> 4 * group & 15) | (word.factor_bits(1) >> 2 * group & 3) << 4) - 32)
           << group % 4 * 8;
  }
};

// Sixteen words from `first` hold two bits of each weight of a block of Q2_K or Q3_K.
template <class Block>
ALWAYS_INLINE auto low_two_bits(Block word, int first, int group, int line) {
  return word(first + group / 8 * 8 + group % 2 * 4 + line) >> group / 2 % 4 * 2 & 3 * kEachByte;
}

struct Q2_K : Format<kQ2_K, 2, 16, 4, 0> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int group, int line) {
    return low_two_bits(word, 4, group, line);
  }

  template <class Block>
  static ALWAYS_INLINE auto scales(Block word, int group) {
    return nibbles(word(group / 4), 0);
  }

  template <class Block>
  static ALWAYS_INLINE auto minimums(Block word, int group) {
    return nibbles(word(group / 4), 1);
  }
};

struct Q3_K : Format<kQ3_K, 3, 16, 4, 4> {
  template <class Block>
  static ALWAYS_INLINE auto line(Block word, int group, int line) {
    return low_two_bits(word, 8, group, line) | (word(group % 2 * 4 + line) >> group / 2 & kEachByte) << 2;
  }

  template <class Block>
  static ALWAYS_INLINE auto scales(Block word, int group) {
    const int four = group / 4;
    const auto stored = nibbles(word(24 + four % 2), four / 2) | (word(26) >> 2 * four & 3 * kEachByte) << 4;
    return (stored + (128 - 32) * kEachByte) ^ 128 * kEachByte;  // each byte less 32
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
  among(Q4_0{}, Q4_1{}, Q5_0{}, Q5_1{}, Q8_0{}, Mxfp4{}, Iq4_nl{}, Iq4_xs{}, Q2_K{}, Q3_K{}, Q4_K{}, Q5_K{},
        Q6_K{});
}

}  // namespace
}  // namespace llamaloop::kernels
