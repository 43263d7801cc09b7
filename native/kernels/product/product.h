// A whole weight product: quantises the tokens, then deals panels to threads and tokens to tiles.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "float_product.h"
#include "runs.h"
#include "tile.h"

namespace llamaloop::kernels {
namespace {

template <class Isa, class Format>
class Product {
  using Packed = PackedBlock<Isa, Format>;
  using Staged = StagedBlock<Isa, Format>;
  using Input = InputBlock<Isa, Format>;
  static constexpr int kRows = kPanelVectors * Isa::kLanes;
  // Tokens go through the matrix in spans whose inputs stay in cache, yet share each staging widely.
  static constexpr int kLeastSpan = 128;
  // How far a lone tile prefetches ahead. It reads a block out of order, so it needs the next one whole.
  static constexpr int kStreamDistance = sizeof(Packed) + 1024;

 public:
  explicit Product(ggml_tensor* node)
      : node_(node), blocks_(node->src[0]->ne[0] / Format::kValues), panels_(divide_up(node->ne[0], kRows)) {}

  void run(Workspace& workspace) {
    const size_t run_bytes = Runs::bytes(node_),
                 input_bytes = whole_lines(sizeof(Input) * blocks_ * ggml_nrows(node_));
    char* memory = workspace.reserve(run_bytes + input_bytes + sizeof(Staged) * blocks_ * workspace.threads);
    const Runs runs(node_, greater<int64_t>(kLeastSpan, Isa::kSpanBytes / sizeof(Input) / blocks_),
                    Isa::kStagedTileTokens, memory);
    inputs_ = reinterpret_cast<Input*>(memory + run_bytes);
    const int64_t sources = ggml_nrows(node_->src[1]);
    alignas(kCacheLine) int64_t dealt = 0;

#pragma omp parallel num_threads(workspace.threads)
    {
      Staged* staged =
          reinterpret_cast<Staged*>(memory + run_bytes + input_bytes) + blocks_ * omp_get_thread_num();
      // A few tokens are shared out in parts.
      const int parts = sources < 4 * workspace.threads ? workspace.threads : 1;
#pragma omp for schedule(static)
      for (int64_t i = 0; i < sources * parts; ++i) {
        quantize(runs, i / parts, runs.uses / sources, blocks_ * (i % parts) / parts,
                 blocks_ * (i % parts + 1) / parts);
      }
      // Long stretches of panels keep prefetches useful. They shrink, to even out unequal cores and experts.
      const int64_t end = runs.count * panels_;
      for (int64_t next = __atomic_load_n(&dealt, __ATOMIC_RELAXED); next < end;) {
        const int64_t length = (end - next) / (3 * workspace.threads) + 1;
        const int64_t first = __atomic_fetch_add(&dealt, length, __ATOMIC_RELAXED);
        for (next = first; next < lesser(end, first + length); ++next)
          multiply_panel(runs, runs.runs[next / panels_], next % panels_, staged);
      }
    }
  }

 private:
  static bool is_staged(const Run& run) { return run.count >= Isa::kLeastStagedTokens; }
  static int tile_tokens(const Run& run) {
    return is_staged(run) ? Isa::kStagedTileTokens : Isa::kTileTokens;
  }

  // The blocks of a tile's tokens are interleaved.
  struct Column {
    Input* first;
    int stride;
  };

  Column column_of(const Runs& runs, int use) const {
    const Run& run = runs.runs[runs.places[use].run];
    const int index = runs.places[use].index, width = tile_tokens(run), tile = index / width * width;
    return {inputs_ + int64_t{run.first + tile} * blocks_ + index - tile, lesser(width, run.count - tile)};
  }

  // One row of the input has `uses` uses in a row: all of a token's experts may read the same.
  void quantize(const Runs& runs, int64_t source_row, int uses, int first_block, int end_block) const {
    const ggml_tensor* source = node_->src[1];
    const char* row = static_cast<const char*>(source->data);
    int64_t rest = source_row;
    for (int axis = 1; rest > 0; ++axis) {
      row += rest % source->ne[axis] * source->nb[axis];
      rest /= source->ne[axis];
    }
    const Column original = column_of(runs, source_row * uses);
    for (int block = first_block; block < end_block; ++block)
      original.first[block * original.stride].quantize(reinterpret_cast<const float*>(row) +
                                                       block * Format::kValues);
    for (int use = 1; use < uses; ++use) {
      const Column copy = column_of(runs, source_row * uses + use);
      for (int block = first_block; block < end_block; ++block)
        copy.first[block * copy.stride] = original.first[block * original.stride];
    }
  }

  void multiply_panel(const Runs& runs, const Run& run, int64_t panel, Staged* staged) const {
    const Packed* packed =
        static_cast<const Packed*>(node_->src[0]->data) + (run.matrix * panels_ + panel) * blocks_;
    const int width = tile_tokens(run), tiles = divide_up(run.count, width);
    for (int block = 0; is_staged(run) && block < blocks_; ++block) staged[block].unpack(packed[block]);

    // Several tiles share the fetching of the next panel.
    Lookahead ahead{
        reinterpret_cast<const char*>(packed) + (tiles > 1 ? sizeof(Packed) * blocks_ : kStreamDistance),
        size_t(divide_up(sizeof(Packed), Format::kGroups * tiles))};
    TileOutput output{runs.outputs + run.first, size_t(panel * kRows),
                      lesser<int>(kRows, node_->ne[0] - panel * kRows)};
    const Input* inputs = inputs_ + int64_t{run.first} * blocks_;
    for (int count = run.count; count > 0; count -= width) {
      if (is_staged(run) && count >= width) {
        Tile<Isa, Format, Isa::kStagedTileTokens>::multiply(staged, blocks_, inputs, output, ahead);
      } else {
        with_constant<Isa::kTileTokens>(count, [&](auto tokens) {
          Tile<Isa, Format, tokens.value>::multiply(packed, blocks_, inputs, output, ahead);
        });
      }
      inputs += width * blocks_;
      output.tokens += width;
      ahead.next += ahead.step * Format::kGroups * blocks_;
    }
  }

  ggml_tensor* const node_;
  const int blocks_;
  const int64_t panels_;
  Input* inputs_ = nullptr;
};

template <class Isa>
void multiply(ggml_tensor* node, Workspace& workspace) {
  if (node->src[0]->type == GGML_TYPE_F32) return multiply_widened<Isa, float>(node, workspace);
  if (node->src[0]->type == GGML_TYPE_F16) return multiply_widened<Isa, Half>(node, workspace);
  if (node->src[0]->type == GGML_TYPE_BF16) return multiply_widened<Isa, ggml_bf16_t>(node, workspace);
  with_format(node->src[0]->type, [&](auto format) { Product<Isa, decltype(format)>(node).run(workspace); });
}

}  // namespace
}  // namespace llamaloop::kernels
