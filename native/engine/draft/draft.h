#pragma once

#include "engine/draft/hit_rate.h"
#include "engine/scheduler.h"
#include "engine/sequence.h"

namespace llamaloop {

// A guess at how a sequence goes on, for one step. It grows through the grammar, a run at a time: drafters
// offer next tokens, the likeliest is taken, and what the grammar then forces follows it.
class Draft {
 public:
  static constexpr size_t kMostTokens = 64;

  // What becomes of the tokens that the grammar forces.
  enum class Forced {
    kGuessed,  // like any other
    kScored,   // certain, but each needs its logits
    kSkipped,
  };

  Draft(Sequence& sequence, Forced forced, size_t most_tokens);

  Sequence& sequence() const { return *sequence_; }
  const Tokens& tokens() const { return tokens_; }
  const std::vector<Run>& runs() const { return runs_; }
  // Of the sequence's text and the drafted tokens together.
  size_t size() const { return sequence_->tokens.size() + tokens_.size(); }
  Token operator[](size_t position) const;

  // These describe the next token. Without a grammar the mask is null, and there is no choice.
  const uint32_t* allowed() const { return allowed_; }
  bool allows(Token token) const {
    return !is_image_cell(token) && (!allowed_ || (allowed_[token / 32] >> token % 32 & 1));
  }
  const std::optional<Choice>& choice() const { return choice_; }

  bool is_open() const { return is_open_; }
  void close() { is_open_ = false; }
  // That every run so far is right.
  double chance() const { return runs_.empty() ? 1 : runs_.back().chance; }
  // Ignores a token that the grammar forbids. `rate` learns the outcome, and must outlive the draft.
  void offer(Token token, HitRate& rate);
  // The offer with the best rate so far, if there is one.
  std::optional<ScoredToken> best_offer() const;
  void take_best_offer();

  // Of the first `runs` runs, those that were guessed and not forced.
  size_t guesses(size_t runs) const;
  // `sampled` is what the model chose in the place of each run. Offers that were not taken learn just as
  // well.
  void learn(const Tokens& sampled) const;

 private:
  struct Offer {
    size_t run;
    Token token;
    HitRate* rate;
  };

  Constraint* grammar();
  void advance(std::optional<ScoredToken> guess);
  bool append(Tokens run, double chance);

  Sequence* sequence_;
  Forced forced_;
  size_t most_tokens_;
  Tokens tokens_;
  std::vector<Run> runs_;
  std::vector<bool> is_guess_;  // by run
  std::vector<Offer> offers_;
  std::optional<Constraint> ahead_;  // a copy of the sequence's grammar, once there are tokens
  const uint32_t* allowed_ = nullptr;
  std::optional<Choice> choice_;
  bool is_open_ = true;
};

}  // namespace llamaloop
