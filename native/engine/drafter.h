#pragma once

#include <array>
#include <deque>

#include "engine/sequence.h"

namespace llamaloop {

// Guesses how a reply goes on, from where its last tokens occurred before: in its own text, in its
// request's hints, or in earlier replies of the same scope.
class Drafter {
 public:
  struct Guess {
    Tokens tokens;
    size_t matched = 0;  // how many tokens before it were equal too
  };

  Drafter();

  Guess guess(const Sequence& sequence) const;
  // For each of the first `count` guessed tokens, the chance that it and all before it are right.
  std::vector<double> chances(const Guess& guess, size_t count) const;
  // `actual` is what the model wrote. Guesses that were not worth a batch teach just as well.
  void learn(const Guess& guess, const Tokens& actual);
  void remember_reply(const Sequence& sequence);

 private:
  static constexpr size_t kMatchClasses = 12;

  struct Reply {
    std::string scope;
    Tokens tokens;
  };

  std::array<double, kMatchClasses + 1> hit_rate_{};  // by length of match
  std::deque<Reply> replies_;                         // newest first
  size_t remembered_tokens_ = 0;
};

}  // namespace llamaloop
