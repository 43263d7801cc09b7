#pragma once

#include <future>
#include <mutex>
#include <stdexcept>
#include <string>

#include "engine/vocabulary.h"
#include "llguidance.h"

namespace llamaloop {

struct GrammarError : std::runtime_error {
  using runtime_error::runtime_error;
};

// A position in a grammar. Every llguidance failure becomes a GrammarError.
class Constraint {
 public:
  Constraint(LlgMatcher* matcher, double slow_mask_ms);

  Constraint clone() const { return Constraint(llg_clone_matcher(matcher_.get()), slow_mask_ms_); }

  // One bit for each token. Valid until a token is consumed.
  const uint32_t* allowed();
  // Of the last `allowed`.
  uint64_t mask_hash() const;
  // Whether the last mask took long enough to hold up a batch.
  bool is_slow() const { return mask_.milliseconds > slow_mask_ms_; }
  // Computes the next `allowed` on another thread. While `is_preparing`, nothing else may be called.
  void prepare_mask();
  bool is_preparing() const;
  void consume(const Token* tokens, size_t count);
  // The tokens that must come next, whatever the model thinks.
  Tokens forced();
  // How many of `tokens` the grammar allows from here. It does not move.
  size_t valid_prefix(const Tokens& tokens);
  bool may_end() { return llg_matcher_is_accepting(matcher_.get()); }
  bool must_end() const { return llg_matcher_is_stopped(matcher_.get()); }

 private:
  struct Mask {
    std::vector<uint32_t> bits;
    double milliseconds;
  };

  static Mask compute_mask(LlgMatcher* matcher);
  int checked(int status);

  Owned<LlgMatcher, llg_free_matcher> matcher_;
  Mask mask_{};
  bool has_mask_ = false;
  double slow_mask_ms_;
  std::future<Mask> preparing_;  // last, so that it is waited for before the matcher is freed
};

// Compiles Lark grammars for one vocabulary, on any thread. It must outlive its constraints.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  Constraint compile(const std::string& lark, double slow_mask_ms = 20);

 private:
  void build_tokenizer();

  const Vocabulary& vocabulary_;
  std::mutex building_;
  Owned<LlgTokenizer, llg_free_tokenizer> tokenizer_;  // built on first use: it can take a second
};

}  // namespace llamaloop
