#pragma once

#include <mutex>
#include <string>

#include "engine/vocabulary.h"
#include "llguidance.h"

namespace llamaloop {

// A position in a grammar. Every llguidance failure becomes an exception.
class Constraint {
 public:
  explicit Constraint(LlgMatcher* matcher);

  Constraint clone() const { return Constraint(llg_clone_matcher(matcher_.get())); }

  // One bit for each token. Valid until the next call.
  const uint32_t* allowed();
  void consume(const Token* tokens, size_t count);
  // The tokens that must come next, whatever the model thinks.
  Tokens forced();
  // How many of `tokens` the grammar allows from here. It does not move.
  size_t valid_prefix(const Tokens& tokens);
  bool may_end() { return llg_matcher_is_accepting(matcher_.get()); }
  bool must_end() const { return llg_matcher_is_stopped(matcher_.get()); }

 private:
  int checked(int status);

  Owned<LlgMatcher, llg_free_matcher> matcher_;
};

// Compiles Lark grammars for one vocabulary, on any thread. It must outlive its constraints.
class GrammarCompiler {
 public:
  explicit GrammarCompiler(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  Constraint compile(const std::string& lark);

 private:
  void build_tokenizer();

  const Vocabulary& vocabulary_;
  std::mutex building_;
  Owned<LlgTokenizer, llg_free_tokenizer> tokenizer_;  // built on first use: it can take a second
};

}  // namespace llamaloop
