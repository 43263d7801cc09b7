// The short convolution over time of recurrent layers. ggml gives it a row for each channel, between
// operations that have a row for each token, so most of the work is turning rows into columns.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "transposed.h"

namespace llamaloop::kernels {
namespace {

// Each channel's remembered inputs, then its new ones, which come as a transposed view.
template <class Isa>
void join_histories(ggml_tensor* node, Workspace& workspace) {
  const ggml_tensor *past = node->src[0], *fresh = node->src[1];
  const int64_t bands = node->ne[1] / kChannelBand;
#pragma omp parallel for schedule(static) num_threads(workspace.threads)
  for (int64_t i = 0; i < bands * node->ne[2]; ++i) {
    const int64_t first = i % bands * kChannelBand, sequence = i / bands;
    for (int64_t time = 0; time < past->ne[0]; ++time) {
      for (int64_t channel = first; channel < first + kChannelBand; ++channel)
        row_of<float>(node, channel, sequence)[time] = row_of<float>(past, channel, sequence)[time];
    }
    copy_transposed<Isa>(row_of<float>(fresh, first, sequence), fresh->nb[0] / sizeof(float), fresh->ne[0],
                         kChannelBand, row_of<float>(node, first, sequence) + past->ne[0], node->ne[0]);
  }
}

template <class Isa>
void convolve(ggml_tensor* node, Workspace& workspace) {
  using Floats = typename Isa::Floats;
  const ggml_tensor *inputs = node->src[0], *filters = node->src[1];
  const int64_t bands = node->ne[0] / kChannelBand, length = inputs->ne[0], width = filters->ne[0];
  const size_t thread_floats = (length + width) * kChannelBand;
  float* const memory =
      reinterpret_cast<float*>(workspace.reserve(sizeof(float) * thread_floats * workspace.threads));
#pragma omp parallel for schedule(static) num_threads(workspace.threads)
  for (int64_t i = 0; i < bands * node->ne[2]; ++i) {
    const int64_t first = i % bands * kChannelBand, sequence = i / bands;
    float *const times = memory + thread_floats * omp_get_thread_num(), *const taps =
                                                                            times + length * kChannelBand;
    copy_transposed<Isa>(row_of<float>(inputs, first, sequence), length, kChannelBand, length, times,
                         kChannelBand);
    copy_transposed<Isa>(row_of<float>(filters, first), width, kChannelBand, width, taps, kChannelBand);
    for (int64_t token = 0; token < node->ne[1]; ++token) {
      for (int channel = 0; channel < kChannelBand; channel += Isa::kLanes) {
        Floats sum{};
        for (int64_t tap = 0; tap < width; ++tap)
          sum = Isa::fused(load<Floats>(times + (token + tap) * kChannelBand + channel),
                           load<Floats>(taps + tap * kChannelBand + channel), sum);
        store(row_of<float>(node, token, sequence) + first + channel, sum);
      }
    }
  }
}

}  // namespace
}  // namespace llamaloop::kernels
