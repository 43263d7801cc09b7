// Products with F32, F16 and BF16 weights, which stay as the file has them. ggml's own sums a lone token in
// another order than a batch.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "../isa/vector.h"

namespace llamaloop::kernels {
namespace {

template <class Isa, class Weight>
class FloatProduct {
  using Floats = typename Isa::Floats;
  static constexpr int kRows = 4, kTokens = Isa::kLanes == 16 ? 6 : 2;
  // These tokens' inputs stay in the L2 cache while every row passes.
  static constexpr int kSpanBytes = 384 << 10;

 public:
  explicit FloatProduct(ggml_tensor* node) : node_(node), weights_(node->src[0]), inputs_(node->src[1]) {}

  void run(Workspace& workspace) const {
    const int64_t tokens = ggml_nrows(node_), bands = divide_up(node_->ne[0], kRows);
    const int64_t span = greater<int64_t>(4, kSpanBytes / inputs_->nb[1] / kTokens) * kTokens;
#pragma omp parallel for schedule(guided) num_threads(workspace.threads)
    for (int64_t i = 0; i < divide_up(tokens, span) * bands; ++i) {
      const int64_t end = lesser(tokens, (i / bands + 1) * span);
      for (int64_t token = i / bands * span; token < end; token += kTokens)
        with_constant<kTokens>(end - token, [&](auto count) { tile<count.value>(i % bands * kRows, token); });
    }
  }

 private:
  template <int kCount>
  __attribute__((noinline)) void tile(int64_t first_row, int64_t first_token) const {
    const int64_t columns = weights_->ne[0], height = node_->ne[0];
    const Weight* rows[kRows];
    UNROLLED for (int row = 0; row < kRows; ++row) rows[row] =
        static_cast<const Weight*>(weights_->data) + lesser(first_row + row, height - 1) * columns;
    const float* inputs = static_cast<const float*>(inputs_->data) + first_token * columns;
    Floats sums[kCount][kRows] = {};
    for (int64_t column = 0; column < columns; column += Isa::kLanes) {
      Floats weights[kRows];
      UNROLLED for (int row = 0; row < kRows; ++row) {
        if (kCount < kTokens) __builtin_prefetch(rows[row] + kRows * columns + column);
        weights[row] = floats_at<Isa>(rows[row] + column);
      }
      UNROLLED for (int token = 0; token < kCount; ++token) {
        const Floats input = floats_at<Isa>(inputs + token * columns + column);
        UNROLLED for (int row = 0; row < kRows; ++row) sums[token][row] =
            Isa::fused(weights[row], input, sums[token][row]);
      }
    }
    UNROLLED for (int token = 0; token < kCount; ++token) {
      float* results = static_cast<float*>(node_->data) + (first_token + token) * height;
      UNROLLED for (int row = 0; row < kRows; ++row) results[lesser(first_row + row, height - 1)] =
          across(narrowed(sums[token][row], kAdd), kAdd)[0];
    }
  }

  ggml_tensor* const node_;
  const ggml_tensor *const weights_, *const inputs_;
};

}  // namespace
}  // namespace llamaloop::kernels
