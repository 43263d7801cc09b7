#pragma once

#include <string>
#include <vector>

#include "llama-cpp.h"

namespace llamaloop::kernels {

// One loaded model, and the measurements that can be taken on it.
class Runner {
 public:
  Runner(const std::string& path, int threads, int cells);

  double load_seconds() const { return load_seconds_; }

  // The median rate at which `tokens` are evaluated after `depth` others.
  double tokens_per_second(int tokens, int depth);

  // Over the first `windows` runs of 512 tokens of the text, each from an empty cache.
  double perplexity(const std::string& text, int windows);

  // Of every token of the vocabulary, after each of the 512 that follow the first `depth` of `text`.
  std::vector<double> log_probabilities(const std::string& text, int depth);

 private:
  std::vector<llama_token> tokenize(const std::string& text, int least) const;
  std::vector<double> predict(const llama_token* tokens, int position);
  void decode(const llama_token* tokens, int count, int position, int sequence, bool all_logits);
  int fill_cache(int depth);

  llama_model_ptr model_;
  llama_context_ptr context_;
  double load_seconds_;
};

}  // namespace llamaloop::kernels
