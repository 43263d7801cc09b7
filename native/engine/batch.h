#pragma once

#include "engine/model.h"

namespace llamaloop {

// The tokens of one pass through a model.
class Batch {
 public:
  explicit Batch(size_t capacity) : batch_(llama_batch_init(static_cast<int>(capacity), 0, 1)) {}
  Batch(const Batch&) = delete;
  ~Batch() { llama_batch_free(batch_); }

  int size() const { return batch_.n_tokens; }
  void clear() { batch_.n_tokens = 0; }
  // Returns the token's row. The caller keeps within the capacity.
  int add(Token token, size_t position, int slot, bool wants_output);
  // Returns the milliseconds that it took, not counting any wait for another model.
  double run(const Model& model);

 private:
  llama_batch batch_;
};

}  // namespace llamaloop
