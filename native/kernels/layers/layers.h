// The operations between the products that ggml does one element at a time.
#pragma once

#include "convolution.h"
#include "delta_net.h"

namespace llamaloop::kernels {
namespace {

// Calls `body(i1, i2, i3)`. A few rows are not worth waking other threads.
template <class Body>
void for_each_row(const ggml_tensor* tensor, Workspace& workspace, Body body) {
  const int64_t rows = ggml_nrows(tensor);
#pragma omp parallel for schedule(static) num_threads(workspace.threads) if (rows > 8)
  for (int64_t row = 0; row < rows; ++row)
    body(row % tensor->ne[1], row / tensor->ne[1] % tensor->ne[2], row / tensor->ne[1] / tensor->ne[2]);
}

inline void write_halves(ggml_tensor* node, Workspace& workspace) {
  const ggml_tensor* rows = node->src[0];
  for_each_row(rows, workspace, [&](int64_t row, int64_t, int64_t) {
    const float* from = row_of<float>(rows, row);
    Half* to = row_of<Half>(node, static_cast<const int64_t*>(node->src[1]->data)[row]);
    for (int64_t i = 0; i < rows->ne[0]; i += Narrow::kLanes)
      store(to + i, _mm256_cvtps_ph(load<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
  });
}

// Weighs each expert's output.
template <class Isa>
void scale_rows(ggml_tensor* node, Workspace& workspace) {
  for_each_row(node, workspace, [&](auto... row) {
    const float *from = row_of<float>(node->src[0], row...), factor = *row_of<float>(node->src[1], row...);
    float* to = row_of<float>(node, row...);
    for (int64_t i = 0; i < node->ne[0]; i += Isa::kLanes) store(to + i, floats_at<Isa>(from + i) * factor);
  });
}

// The SwiGLU of gpt-oss, which clamps both inputs.
template <class Isa>
void clamped_gate(ggml_tensor* node, Workspace& workspace) {
  using Floats = typename Isa::Floats;
  const float steepness = load<float>(node->op_params + 2) * kLog2E;
  const Floats limit = splat<Floats>(load<float>(node->op_params + 3));
  for_each_row(node, workspace, [&](auto... row) {
    const float *gates = row_of<float>(node->src[0], row...), *values = row_of<float>(node->src[1], row...);
    float* to = row_of<float>(node, row...);
    for (int64_t i = 0; i < node->ne[0]; i += Isa::kLanes) {
      const Floats gate = lesser(floats_at<Isa>(gates + i), limit);
      const Floats value = greater(lesser(floats_at<Isa>(values + i), limit), -limit);
      const Floats decay = power_of_two<Isa>(lesser(gate * steepness, gate * -steepness));
      store(to + i, (gate * steepness < 0 ? gate * decay : gate) / (1.f + decay) * (value + 1.f));
    }
  });
}

template <class Isa>
void compute_layer(ggml_tensor* node, Workspace& workspace) {
  switch (node->op) {
    case GGML_OP_SET_ROWS: return write_halves(node, workspace);
    case GGML_OP_MUL: return scale_rows<Isa>(node, workspace);
    case GGML_OP_GLU: return clamped_gate<Isa>(node, workspace);
    case GGML_OP_CONCAT: return join_histories<Isa>(node, workspace);
    case GGML_OP_SSM_CONV: return convolve<Isa>(node, workspace);
    case GGML_OP_GATED_DELTA_NET: return DeltaNet<Isa>(node).run(workspace);
    default: return;  // a view
  }
}

}  // namespace
}  // namespace llamaloop::kernels
