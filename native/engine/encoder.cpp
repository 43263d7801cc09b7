#include "engine/encoder.h"

#include <algorithm>
#include <stdexcept>

#include "engine/batch.h"
#include "engine/cache/kv.h"

namespace llamaloop {
namespace {

// Attention spans the whole batch, so packing more short inputs together than this costs time.
constexpr size_t kPackedTokens = 256;

}  // namespace

std::vector<std::vector<float>> Encoder::encode(const std::vector<Tokens>& inputs) {
  if (model_.kind == ModelKind::kText || !model_.context())
    throw std::invalid_argument("the model does not encode");
  for (const Tokens& input : inputs) {
    if (input.empty() || input.size() > size_t(model_.context_tokens) ||
        !std::all_of(input.begin(), input.end(), [&](Token token) { return vocabulary_.contains(token); })) {
      throw std::invalid_argument("an input is empty, too long, or has a token outside the vocabulary");
    }
  }
  const std::lock_guard lock(turn_);
  std::vector<std::vector<float>> outputs;
  while (outputs.size() < inputs.size()) {
    const size_t first = outputs.size();
    size_t count = 1, tokens = inputs[first].size();
    while (first + count < inputs.size() && count < size_t(model_.slots) &&
           (tokens += inputs[first + count].size()) <= kPackedTokens) {
      count++;
    }
    encode_batch(&inputs[first], count, outputs);
  }
  return outputs;
}

void Encoder::encode_batch(const Tokens* inputs, size_t count, std::vector<std::vector<float>>& outputs) {
  Batch batch(std::max<size_t>(model_.context_tokens, kPackedTokens));
  Kv::forget_all(model_);
  // llama.cpp computes logits for every token that it pools, so a causal model pools only the last.
  const auto first_pooled = [&](size_t slot) {
    return model_.pools_last_token() ? inputs[slot].size() - 1 : 0;
  };
  const auto run = [&](bool pools) {
    llama_set_embeddings(model_.context(), pools);
    batch.run(model_);
    batch.clear();
  };
  for (size_t slot = 0; slot < count; slot++) {
    for (size_t i = 0; i < first_pooled(slot); i++) {
      batch.add(inputs[slot][i], i, static_cast<int>(slot), false);
      if (batch.size() == Model::kBatchTokens) run(false);
    }
  }
  if (batch.size() > 0) run(false);
  for (size_t slot = 0; slot < count; slot++) {
    for (size_t i = first_pooled(slot); i < inputs[slot].size(); i++)
      batch.add(inputs[slot][i], i, static_cast<int>(slot), true);
  }
  run(true);
  const size_t width = model_.kind == ModelKind::kRerank ? llama_model_n_cls_out(model_.weights())
                                                         : llama_model_n_embd_out(model_.weights());
  for (size_t slot = 0; slot < count; slot++) {
    const float* output = llama_get_embeddings_seq(model_.context(), static_cast<int>(slot));
    if (!output) throw std::runtime_error("the model gave no pooled output");
    outputs.emplace_back(output, output + width);
  }
}

}  // namespace llamaloop
