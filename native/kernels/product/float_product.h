// Products with F32, F16 and BF16 weights, which stay as the file has them. ggml's own sums a lone token in
// another order than a batch.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "../isa/vector.h"

namespace llamaloop::kernels {
namespace {

// Widens the weights, and multiplies in F32.
template <class Isa, class WeightType>
struct WideningDot {
  using Weight = WeightType;
  using Input = float;
  static constexpr int kColumns = Isa::kLanes;

  static ALWAYS_INLINE void convert(const float* from, Input* to) { store(to, floats_at<Isa>(from)); }
  static ALWAYS_INLINE auto read(const Weight* from) { return floats_at<Isa>(from); }
  static ALWAYS_INLINE auto add(typename Isa::Floats sum, typename Isa::Floats weights,
                                typename Isa::Floats inputs) {
    return Isa::fused(weights, inputs, sum);
  }
};

template <class Isa, class Dot>
class FloatProduct {
  using Floats = typename Isa::Floats;
  using Weight = typename Dot::Weight;
  using Input = typename Dot::Input;
  // The rows stay in the L1 cache, and inputs come from L2, so a tile is taller than wide.
  static constexpr int kRows = Isa::kLanes == 16 ? 6 : 3, kTokens = Isa::kLanes == 16 ? 4 : 3;
  // These tokens' inputs stay in the L2 cache while every row passes.
  static constexpr int kSpanBytes = 512 << 10;

 public:
  explicit FloatProduct(ggml_tensor* node) : node_(node), columns_(node->src[0]->ne[0]) {}

  void run(Workspace& workspace) {
    const int64_t tokens = ggml_nrows(node_), bands = divide_up(node_->ne[0], kRows);
    const int64_t span = greater<int64_t>(4, kSpanBytes / sizeof(Input) / columns_ / kTokens) * kTokens;
    inputs_ = reinterpret_cast<Input*>(workspace.reserve(sizeof(Input) * tokens * columns_));
#pragma omp parallel num_threads(workspace.threads)
    {
#pragma omp for schedule(static)
      for (int64_t i = 0; i < tokens * columns_; i += Dot::kColumns)
        Dot::convert(static_cast<const float*>(node_->src[1]->data) + i, inputs_ + i);
#pragma omp for schedule(dynamic, bands / (8 * workspace.threads) + 1) nowait
      for (int64_t i = 0; i < divide_up(tokens, span) * bands; ++i) {
        const int64_t end = lesser(tokens, (i / bands + 1) * span);
        for (int64_t token = i / bands * span; token < end; token += kTokens)
          with_constant<kTokens>(end - token, [&](auto count) {
            tile<count.value>(i % bands * kRows, token, token % span / kTokens);
          });
      }
    }
  }

 private:
  // Of the tiles that share these rows, the first fetches the next ones.
  template <int kCount>
  __attribute__((noinline)) void tile(int64_t first_row, int64_t first_token, int64_t index) const {
    const int64_t columns = columns_, height = node_->ne[0];
    const Weight* rows[kRows];
    UNROLLED for (int row = 0; row < kRows; ++row) rows[row] =
        row_of<Weight>(node_->src[0], lesser(first_row + row, height - 1));
    const Weight* ahead = rows[0] + (index == 0 ? kRows * columns : 0);
    const Input* inputs = inputs_ + first_token * columns;
    Floats sums[kCount][kRows] = {};
    for (int64_t column = 0; column < columns; column += Dot::kColumns) {
      UNROLLED for (size_t byte = 0; byte < sizeof(Weight) * kRows * Dot::kColumns; byte += kCacheLine)
          __builtin_prefetch(reinterpret_cast<const char*>(ahead + kRows * column) + byte, 0, 2);
      Floats weights[kRows];
      UNROLLED for (int row = 0; row < kRows; ++row) weights[row] = Dot::read(rows[row] + column);
      UNROLLED for (int token = 0; token < kCount; ++token) {
        const Floats input = unfused(load<Floats>(inputs + token * columns + column));
        UNROLLED for (int row = 0; row < kRows; ++row) sums[token][row] =
            Dot::add(sums[token][row], weights[row], input);
      }
    }
    UNROLLED for (int token = 0; token < kCount; ++token) {
      float* results = static_cast<float*>(node_->data) + (first_token + token) * height;
      UNROLLED for (int row = 0; row < kRows; ++row) {
        // Without the barrier, GCC keeps every sum in memory throughout the loop above.
        results[lesser(first_row + row, height - 1)] =
            across(narrowed(unfused(sums[token][row]), kAdd), kAdd)[0];
      }
    }
  }

  ggml_tensor* const node_;
  const int64_t columns_;
  Input* inputs_ = nullptr;
};

template <class Isa, class Weight>
void multiply_widened(ggml_tensor* node, Workspace& workspace) {
  FloatProduct<Isa, WideningDot<Isa, Weight>>(node).run(workspace);
}

}  // namespace
}  // namespace llamaloop::kernels
