#pragma once

#include <unordered_map>
#include <utility>

#include "engine/types.h"

namespace llamaloop {

struct Sampling {
  float temperature = 0;
  int top_k = 0;  // 0 keeps every token
  float top_p = 1;
  float min_p = 0;
  float typical_p = 1;
  float repeat_penalty = 1;
  int repeat_window = 64;  // of the prompt and the reply; the other penalties count the reply alone
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<Token, float>> logit_bias;
  Tokens avoided_first;  // the first token is one of these only if the grammar allows no other
  uint64_t seed = 0;
  bool is_seeded = false;  // the client chose the seed, and so expects the reply to repeat
};

struct ScoredToken {
  Token token;
  float score;
};

// The `count` highest-scoring tokens, best first. `allowed` is a bit for each token, or null.
std::vector<ScoredToken> best_tokens(const float* logits, int size, const uint32_t* allowed, size_t count);

// Subtract this from a logit to get its log probability.
float log_normalizer(const float* logits, int size);

class Sampler {
 public:
  // `suppressed` tokens are never sampled.
  explicit Sampler(Sampling settings, const Tokens& suppressed = {});

  // The random draws depend only on the seed and on how many tokens were recorded, so forced and
  // drafted tokens leave a seeded reply unchanged.
  Token sample(const float* logits, int size, const uint32_t* allowed, const Tokens& history);
  // What a drafter's logits give with the draws of `ahead` tokens later. The score is its share of the odds.
  ScoredToken predict(const float* logits, int size, const uint32_t* allowed, const Tokens& history,
                      size_t ahead);
  void record(Token token);

 private:
  const float* adjusted(const float* logits, int size, const Tokens& history, uint64_t position);
  std::vector<ScoredToken> contenders(const float* logits, int size, const uint32_t* allowed,
                                      uint64_t position, size_t count_if_greedy) const;

  Sampling settings_;
  std::unordered_map<Token, int> counts_;
  uint64_t position_ = 0;
  std::vector<float> scratch_;
};

}  // namespace llamaloop
