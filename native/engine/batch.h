#pragma once

#include "engine/model.h"

namespace llamaloop {

// Returns the milliseconds that it took, not counting any wait for another model.
double run_batch(const Model& model, llama_context* context, const llama_batch& batch);

// The tokens of one pass through a model.
class Batch {
 public:
  // With a `hidden_width`, each token comes with a hidden state.
  explicit Batch(size_t capacity, size_t hidden_width = 0)
      : batch_(llama_batch_init(static_cast<int>(capacity), 0, 1)), hidden_width_(hidden_width) {}
  Batch(const Batch&) = delete;
  ~Batch() { llama_batch_free(batch_); }

  int size() const { return batch_.n_tokens; }
  void clear() { batch_.n_tokens = 0, hidden_.clear(); }
  // Returns the token's row. The caller keeps within the capacity.
  int add(Token token, size_t position, int slot, bool wants_output, const float* hidden = nullptr);
  double run(const Model& model) { return run(model, model.context()); }
  double run(const Model& model, llama_context* context);

 private:
  llama_batch batch_;
  size_t hidden_width_;
  std::vector<float> hidden_;
};

}  // namespace llamaloop
