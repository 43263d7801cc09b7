#pragma once

#include <mutex>

#include "engine/model.h"
#include "engine/vocabulary.h"

namespace llamaloop {

// Runs an embedding or reranking model, which has no engine thread. Callers on any thread take turns.
class Encoder {
 public:
  Encoder(const Model& model, const Vocabulary& vocabulary) : model_(model), vocabulary_(vocabulary) {}

  // For each input, its pooled embedding or its scores.
  std::vector<std::vector<float>> encode(const std::vector<Tokens>& inputs);

 private:
  void encode_batch(const Tokens* inputs, size_t count, std::vector<std::vector<float>>& outputs);

  const Model& model_;
  const Vocabulary& vocabulary_;
  std::mutex turn_;
};

}  // namespace llamaloop
