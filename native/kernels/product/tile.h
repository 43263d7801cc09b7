// The inner loop of every weight product: one panel of rows against a few tokens.
//
// An instruction set supplies Dot<Format>, with
//   line(bytes)                 a line of weights in the form that `add` takes
//   Input, store_inputs         the same for activations
//   start(first, second)        a lane's initial value, from the parts due to each half of a line
//   add(dots, line, input)      adds four products to each lane
//   scale(bytes, which)         a group's scale in the form that `add_scaled` takes
//   add_scaled(sum, dots, scale), unscaled(dots)
//   kCrosses                    whether staged blocks use add_crossed, whose surplus must be taken off first
#pragma once

#include "blocks.h"
#include "input.h"

namespace llamaloop::kernels {
namespace {

// Packed weights to fetch while a tile computes. A little for each group keeps memory busy without bursts.
struct Lookahead {
  const char* next;
  size_t step;
};

struct TileOutput {
  float* const* tokens;  // where each token's results start
  size_t first_row;
  int rows;  // fewer than a panel has, at the end of a matrix
};

template <class Isa, class Format, int kTokens>
struct Tile {
  using Dot = typename Isa::template Dot<Format>;
  using Input = InputBlock<Isa, Format>;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Sums = typename Dot::Sum[kTokens][kPanelVectors];
  static constexpr size_t kGroupBytes = sizeof(PackedBlock<Isa, Format>) / Format::kGroups;
  // A narrow tile mostly runs alone, and so reads its weights once.
  static constexpr int kLocality = Isa::kStreamsPastL2 && kTokens < Isa::kTileTokens ? 0 : 3;
  template <class Block>
  static constexpr bool kCrossed = Dot::kCrosses && Block::kStaged;

  template <class Block>
  static ALWAYS_INLINE void add_group(Sums& sums, const Block& block, const Input* inputs, int group,
                                      Lookahead& ahead) {
    UNROLLED for (size_t offset = 0; offset < (Block::kStaged ? 1 : kGroupBytes); offset += kCacheLine) {
      __builtin_prefetch(ahead.next + offset, 0, kLocality);
    }
    ahead.next += ahead.step;

    Ints dots[kTokens][kPanelVectors];
    UNROLLED for (int token = 0; token < kTokens; ++token) {
      UNROLLED for (int vector = 0; vector < kPanelVectors; ++vector) {
        Ints& start = dots[token][vector];
        if constexpr (kCrossed<Block>) {
          start = block.crossed_start(vector) + inputs[token].crossed_start;
        } else {
          start = Format::kCentre ? splat<Ints>(inputs[token].starts[group]) : Ints{};
        }
      }
    }
    UNROLLED for (int line = 0; line < Format::kLines; ++line) {
      const typename Dot::Line weights[] = {block.line(0, group, line), block.line(1, group, line)};
      UNROLLED for (int token = 0; token < kTokens; ++token) {
        UNROLLED for (int vector = 0; vector < kPanelVectors; ++vector) {
          Ints& dot = dots[token][vector];
          const auto& input = inputs[token].lines[group][line];
          if constexpr (kCrossed<Block>) {
            dot = Dot::add_crossed(dot, weights[vector], input);
          } else {
            dot = Dot::add(dot, weights[vector], input);
          }
        }
      }
    }
    UNROLLED for (int vector = 0; vector < kPanelVectors; ++vector) {
      UNROLLED for (int token = 0; token < kTokens; ++token) {
        auto& sum = sums[token][vector];
        if constexpr (Format::kHasScales) {
          sum = Dot::add_scaled(sum, dots[token][vector], block.scale(vector, group));
        } else {
          sum = Dot::unscaled(dots[token][vector]);
        }
      }
    }
  }

  template <class Block>
  static ALWAYS_INLINE void subtract_minimum(Floats (&totals)[kTokens][kPanelVectors], const Block& block,
                                             const Input* inputs, int group) {
    const Floats minimums[] = {block.minimum(0, group), block.minimum(1, group)};
    UNROLLED for (int token = 0; token < kTokens; ++token) {
      UNROLLED for (int vector = 0; vector < kPanelVectors; ++vector) {
        totals[token][vector] -= minimums[vector] * inputs[token].sums[group];
      }
    }
  }

  // `inputs` holds the tokens of the first block, then those of the second, and so on.
  template <class Block>
  static __attribute__((noinline)) void multiply(const Block* blocks, int count, const Input* inputs,
                                                 TileOutput output, Lookahead ahead) {
    Floats totals[kTokens][kPanelVectors] = {};
    for (const Block* block = blocks; block < blocks + count; ++block, inputs += kTokens) {
      Sums sums = {};
      // Unpacking wants constant shifts, but a wide tile, fully unrolled, outgrows the micro-op cache.
      constexpr int kUnrolled = Block::kStaged ? 1 : kTokens <= 2 ? Format::kGroups : Format::kPeriod;
      _Pragma("GCC unroll 1") for (int first = 0; first < Format::kGroups; first += kUnrolled) {
        if constexpr (kUnrolled < Format::kGroups) asm("" : "+r"(first));  // or GCC unrolls two rounds anyway
        UNROLLED for (int group = 0; group < kUnrolled; ++group) {
          // This is first + group, spelled so that the compiler knows its low bits.
          add_group(sums, *block, inputs, (first & -kUnrolled) | group, ahead);
          // Loading a word again is cheaper than the spills that keep it for a later group.
          if constexpr (!Block::kStaged) asm volatile("" ::: "memory");
        }
      }
      UNROLLED for (int vector = 0; vector < kPanelVectors; ++vector) {
        UNROLLED for (int token = 0; token < kTokens; ++token) {
          totals[token][vector] +=
              Isa::to_floats(sums[token][vector]) * (block->factor(vector) * inputs[token].scale);
        }
      }
      if constexpr (Format::kHasMinimums) {
        UNROLLED for (int group = 0; group < Format::kGroups; ++group) {
          subtract_minimum(totals, *block, inputs, group);
        }
      }
    }
    UNROLLED for (int token = 0; token < kTokens; ++token) {
      const Floats row[] = {totals[token][0], totals[token][1]};
      float* to = output.tokens[token] + output.first_row;
      if (output.rows == kPanelVectors * Isa::kLanes) {
        store(to, row[0]);
        store(to + Isa::kLanes, row[1]);
      } else {
        std::memcpy(to, row, output.rows * sizeof(float));
      }
    }
  }
};

}  // namespace
}  // namespace llamaloop::kernels
