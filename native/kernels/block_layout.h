// How ggml's quantised blocks are packed. A panel is a run of rows; for each block position it holds the
// 32-bit words of those rows interleaved, then their F16 factors interleaved. So a vector load puts one
// row in each lane, and a packed matrix is as large as the original, but for zero rows in its last panel.
#pragma once

#include <cstdint>

#include "ggml.h"

namespace llamaloop::kernels {

struct BlockLayout {
  ggml_type type;
  int words_at, words;      // where the integer fields start in ggml's block, and how many words they fill
  int factors_at, factors;  // the same for its other fields, which are F16 as a rule
  int factor_bytes = 2;
};

constexpr BlockLayout kQ4_0{GGML_TYPE_Q4_0, 2, 4, 0, 1};
// Word 0 holds the fifth bits. Packing moves that of value 4 * i + j to bit i of byte j.
constexpr BlockLayout kQ5_0{GGML_TYPE_Q5_0, 2, 5, 0, 1};
constexpr BlockLayout kQ4_1{GGML_TYPE_Q4_1, 4, 4, 0, 2};
constexpr BlockLayout kQ5_1{GGML_TYPE_Q5_1, 4, 5, 0, 2};  // packed as Q5_0 is
constexpr BlockLayout kQ8_0{GGML_TYPE_Q8_0, 2, 8, 0, 1};
constexpr BlockLayout kMxfp4{GGML_TYPE_MXFP4, 1, 4, 0, 1, 1};  // its factor is an exponent
constexpr BlockLayout kIq4_nl{GGML_TYPE_IQ4_NL, 2, 4, 0, 1};
constexpr BlockLayout kIq4_xs{GGML_TYPE_IQ4_XS, 4, 33, 0, 2};  // its second "factor" is the scales' high bits
constexpr BlockLayout kQ2_K{GGML_TYPE_Q2_K, 0, 20, 80, 2};
constexpr BlockLayout kQ3_K{GGML_TYPE_Q3_K, 0, 27, 108, 1};
constexpr BlockLayout kQ4_K{GGML_TYPE_Q4_K, 4, 35, 0, 2};
constexpr BlockLayout kQ5_K{GGML_TYPE_Q5_K, 4, 43, 0, 2};
// Three words hold the same four positions of four quarters. Packing gives each of the first three quarters
// the low six bits of one word's bytes, and spreads the fourth over the top bits.
constexpr BlockLayout kQ6_K{GGML_TYPE_Q6_K, 0, 52, 208, 1};
// For each half of a block, the first of each of those three words.
constexpr int kQ6_KParts[2][3] = {{0, 8, 32}, {16, 24, 40}};

constexpr BlockLayout kBlockLayouts[] = {kQ4_0,   kQ4_1, kQ5_0, kQ5_1, kQ8_0, kMxfp4, kIq4_nl,
                                         kIq4_xs, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K};

// Null for a type that is not packed.
const BlockLayout* layout_of(ggml_type type);

constexpr uint32_t kEachByte = 0x01010101;

}  // namespace llamaloop::kernels
