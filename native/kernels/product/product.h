// A whole weight product: quantises the tokens, then deals panels to threads and tokens to tiles.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "tile.h"

namespace llamaloop::kernels {
namespace {

template <class Isa, class Format>
class Product {
  using Packed = PackedBlock<Isa, Format>;
  using Staged = StagedBlock<Isa, Format>;
  using Input = InputBlock<Isa, Format>;
  static constexpr int kRows = kPanelVectors * Isa::kLanes, kTileTokens = Isa::kTileTokens;
  // Staging a panel pays from this many tiles on.
  static constexpr int kStagedTiles = 4;
  // Tokens go through the matrix in spans whose inputs stay in cache, yet share each staging widely.
  static constexpr int kSpanBytes = 512 << 10, kLeastSpan = 128;
  // How far a lone tile prefetches ahead. It reads a block out of order, so it needs the next one whole.
  static constexpr int kStreamDistance = sizeof(Packed) + 1024;

 public:
  explicit Product(ggml_tensor* node)
      : node_(node),
        blocks_(node->src[0]->ne[0] / Format::kValues),
        panels_(divide_up(node->ne[0], kRows)),
        tokens_(ggml_nrows(node)) {}

  void run(Workspace& workspace) {
    const size_t input_bytes = whole_lines(sizeof(Input) * blocks_ * tokens_);
    char* memory = workspace.reserve(input_bytes + sizeof(Staged) * blocks_ * workspace.threads);
    inputs_ = reinterpret_cast<Input*>(memory);
    const int64_t spans =
        divide_up(tokens_, greater<int64_t>(kLeastSpan, kSpanBytes / sizeof(Input) / blocks_));
    const int64_t span = divide_up(tokens_, spans * kTileTokens) * kTileTokens;

#pragma omp parallel num_threads(workspace.threads)
    {
      Staged* staged = reinterpret_cast<Staged*>(memory + input_bytes) + blocks_ * omp_get_thread_num();
#pragma omp for collapse(2) schedule(static)
      for (int64_t token = 0; token < tokens_; ++token) {
        for (int block = 0; block < blocks_; ++block) quantize(token, block);
      }
      for (int64_t first = 0; first < tokens_; first += span) {
        // Long runs of panels keep prefetches useful; the shrinking tail evens out unequal cores.
#pragma omp for schedule(guided) nowait
        for (int64_t panel = 0; panel < panels_; ++panel) {
          multiply_panel(panel, first, lesser(span, tokens_ - first), staged);
        }
      }
    }
  }

 private:
  void quantize(int64_t token, int block) const {
    const ggml_tensor* source = node_->src[1];
    const char* row = static_cast<const char*>(source->data);
    int64_t rest = token;
    for (int axis = 1; rest > 0; ++axis) {
      row += rest % source->ne[axis] * source->nb[axis];
      rest /= source->ne[axis];
    }
    const int64_t first = token / kTileTokens * kTileTokens;
    const int64_t width = lesser<int64_t>(kTileTokens, tokens_ - first);
    inputs_[first * blocks_ + block * width + token - first].quantize(reinterpret_cast<const float*>(row) +
                                                                      block * Format::kValues);
  }

  void multiply_panel(int64_t panel, int64_t first, int count, Staged* staged) const {
    const Packed* packed = static_cast<const Packed*>(node_->src[0]->data) + panel * blocks_;
    const int tiles = divide_up(count, kTileTokens);
    const bool staging = count >= kStagedTiles * kTileTokens;
    for (int block = 0; staging && block < blocks_; ++block) staged[block].unpack(packed[block]);

    // Several tiles share the fetching of the next panel.
    Lookahead ahead{
        reinterpret_cast<const char*>(packed) + (tiles > 1 ? sizeof(Packed) * blocks_ : kStreamDistance),
        size_t(divide_up(sizeof(Packed), Format::kGroups * tiles))};
    const size_t rows = node_->ne[0];
    TileOutput output{static_cast<float*>(node_->data) + first * rows + panel * kRows, rows,
                      lesser<int>(kRows, rows - panel * kRows)};
    for (const Input* inputs = inputs_ + first * blocks_; count > 0; count -= kTileTokens) {
      if (staging && count >= kTileTokens) {
        Tile<Isa, Format, kTileTokens>::multiply(staged, blocks_, inputs, output, ahead);
      } else {
        with_constant<kTileTokens>(count, [&](auto tokens) {
          Tile<Isa, Format, tokens.value>::multiply(packed, blocks_, inputs, output, ahead);
        });
      }
      inputs += kTileTokens * blocks_;
      output.first += kTileTokens * rows;
      ahead.next += ahead.step * Format::kGroups * blocks_;
    }
  }

  ggml_tensor* const node_;
  const int blocks_;
  const int64_t panels_, tokens_;
  Input* inputs_ = nullptr;
};

template <class Isa>
void multiply(ggml_tensor* node, Workspace& workspace) {
  with_format(node->src[0]->type, [&](auto format) { Product<Isa, decltype(format)>(node).run(workspace); });
}

}  // namespace
}  // namespace llamaloop::kernels
