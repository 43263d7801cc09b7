// The gated delta rule. Each element of a head's output has its own row of the state, so a band of them goes
// through every token while it stays in the L1 cache, with one element in each lane.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "transposed.h"

namespace llamaloop::kernels {
namespace {

template <class Isa>
class DeltaNet {
  using Floats = typename Isa::Floats;
  static constexpr int kVectors = 4, kBand = kVectors * Isa::kLanes;
  static_assert(kChannelBand % kBand == 0);
  using State = Floats (*)[kVectors];  // by element of the key

 public:
  explicit DeltaNet(ggml_tensor* node)
      : node_(node),
        size_(node->src[2]->ne[0]),
        heads_(node->src[2]->ne[1]),
        tokens_(node->src[2]->ne[2]),
        sequences_(node->src[2]->ne[3]) {}

  void run(Workspace& workspace) const {
    const int64_t bands = size_ / kBand;
    const State states =
        reinterpret_cast<State>(workspace.reserve(sizeof(*State{}) * size_ * workspace.threads));
#pragma omp parallel for schedule(guided) num_threads(workspace.threads)
    for (int64_t i = 0; i < sequences_ * heads_ * bands; ++i)
      run_band(states + size_ * omp_get_thread_num(), i / bands / heads_, i / bands % heads_,
               i % bands * kBand);
  }

 private:
  void run_band(State state, int64_t sequence, int64_t head, int64_t first) const {
    float* const outputs = static_cast<float*>(node_->data);
    // The outputs are followed by the states after the last few tokens, latest first.
    float* const snapshots = outputs + size_ * heads_ * tokens_ * sequences_;
    const int64_t kept = node_->op_params[0], band_at = ((sequence * heads_ + head) * size_ + first) * size_;
    copy_transposed<Isa>(static_cast<const float*>(node_->src[5]->data) + band_at, size_, kBand, size_,
                         reinterpret_cast<float*>(state), kBand);
    for (int64_t token = 0; token < tokens_; ++token) {
      const auto input = [&](int source) {
        const ggml_tensor* tensor = node_->src[source];  // heads and sequences may share one
        return row_of<float>(tensor, head % tensor->ne[1], token, sequence / (sequences_ / tensor->ne[3]));
      };
      step(state, input(0), input(1), input(2) + first, __builtin_expf(*input(3)), *input(4),
           outputs + ((sequence * tokens_ + token) * heads_ + head) * size_ + first);
      const int64_t age = tokens_ - 1 - token;
      if (age < kept) {
        copy_transposed<Isa>(reinterpret_cast<float*>(state), kBand, size_, kBand,
                             snapshots + age * sequences_ * heads_ * size_ * size_ + band_at, size_);
      }
    }
  }

  // Sums alternate between two sets, so that no addition waits for the one before.
  __attribute__((noinline)) void step(State state, const float* query, const float* key, const float* value,
                                      float decay, float rate, float* output) const {
    Floats recalled[2][kVectors] = {}, read[2][kVectors] = {}, deltas[kVectors];
    for (int64_t pair = 0; pair < size_; pair += 2) {
      UNROLLED for (int i = 0; i < 2; ++i) {
        UNROLLED for (int v = 0; v < kVectors; ++v) recalled[i][v] =
            Isa::fused(state[pair + i][v], splat<Floats>(key[pair + i]), recalled[i][v]);
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) deltas[v] =
        (load<Floats>(value + v * Isa::kLanes) - (recalled[0][v] + recalled[1][v]) * decay) * rate;
    for (int64_t pair = 0; pair < size_; pair += 2) {
      UNROLLED for (int i = 0; i < 2; ++i) {
        const Floats keys = splat<Floats>(key[pair + i]), queries = splat<Floats>(query[pair + i]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Floats updated = Isa::fused(deltas[v], keys, state[pair + i][v] * decay);
          state[pair + i][v] = updated;
          read[i][v] = Isa::fused(updated, queries, read[i][v]);
        }
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v)
        store(output + v * Isa::kLanes, (read[0][v] + read[1][v]) * (1 / __builtin_sqrtf(size_)));
  }

  ggml_tensor* const node_;
  const int64_t size_, heads_, tokens_, sequences_;
};

}  // namespace
}  // namespace llamaloop::kernels
