#include "engine/drafter.h"

#include <algorithm>

namespace llamaloop {
namespace {

constexpr size_t kLongestMatch = 32;
constexpr size_t kLongestGuess = 24;
constexpr size_t kRememberedTokens = 16384;
// A reply is remembered with the end of its prompt, so that its opening can be guessed too.
constexpr size_t kLeadInTokens = 4;
constexpr double kLearningRate = 0.04;

// A scan takes microseconds at any context size, so there is no index to maintain.
void improve(Drafter::Guess& best, const Tokens& text, const Tokens& source) {
  for (size_t end = source.size(); end > 1 && best.matched < kLongestMatch;) {
    if (source[--end - 1] != text.back()) continue;
    const size_t most = std::min({end, text.size(), kLongestMatch});
    size_t matched = 1;
    while (matched < most && source[end - 1 - matched] == text[text.size() - 1 - matched]) matched++;
    if (matched <= best.matched) continue;
    best = {Tokens(source.begin() + end, source.begin() + std::min(source.size(), end + kLongestGuess)),
            matched};
  }
}

}  // namespace

Drafter::Drafter() {
  for (size_t matched = 0; matched <= kMatchClasses; matched++)
    hit_rate_[matched] = matched / (matched + 2.0);
}

Drafter::Guess Drafter::guess(const Sequence& sequence) const {
  Guess best;
  improve(best, sequence.tokens, sequence.request.draft_hints);
  for (const Reply& reply : replies_) {
    if (reply.scope == sequence.request.scope) improve(best, sequence.tokens, reply.tokens);
  }
  improve(best, sequence.tokens, sequence.tokens);
  return best;
}

std::vector<double> Drafter::chances(const Guess& guess, size_t count) const {
  std::vector<double> chances(count);
  double chance = 0.999;  // certainty is for forced tokens
  for (size_t i = 0; i < count; i++)
    chances[i] = chance *= hit_rate_[std::min(guess.matched + i, kMatchClasses)];
  return chances;
}

void Drafter::learn(const Guess& guess, const Tokens& actual) {
  for (size_t i = 0; i < std::min(guess.tokens.size(), actual.size()); i++) {
    const bool hit = guess.tokens[i] == actual[i];
    double& rate = hit_rate_[std::min(guess.matched + i, kMatchClasses)];
    rate += (hit - rate) * kLearningRate;
    if (!hit) return;
  }
}

void Drafter::remember_reply(const Sequence& sequence) {
  if (sequence.generated == 0) return;
  const Tokens& text = sequence.tokens;
  const size_t length = std::min({sequence.generated + kLeadInTokens, text.size(), kRememberedTokens});
  replies_.push_front({sequence.request.scope, Tokens(text.end() - length, text.end())});
  for (remembered_tokens_ += length; remembered_tokens_ > kRememberedTokens; replies_.pop_back()) {
    remembered_tokens_ -= replies_.back().tokens.size();
  }
}

}  // namespace llamaloop
