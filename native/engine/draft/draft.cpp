#include "engine/draft/draft.h"

#include <algorithm>

namespace llamaloop {
namespace {

// No batch is cheap enough for less.
constexpr double kLeastChance = 0.06;

}  // namespace

Draft::Draft(Sequence& sequence, Forced forced, size_t most_tokens)
    : sequence_(&sequence),
      forced_(forced),
      most_tokens_(std::min({most_tokens, kMostTokens, sequence.room() - 1})),
      choice_(sequence.choices.empty() ? std::nullopt : std::optional(sequence.choices.back())) {
  advance({});
}

Token Draft::operator[](size_t position) const {
  const Tokens& known = sequence_->tokens;
  return position < known.size() ? known[position] : tokens_[position - known.size()];
}

Constraint* Draft::grammar() { return ahead_ ? &*ahead_ : sequence_->constraint(); }

void Draft::offer(Token token, HitRate& rate) {
  if (allows(token)) offers_.push_back({runs_.size(), token, &rate});
}

std::optional<ScoredToken> Draft::best_offer() const {
  std::optional<ScoredToken> best;
  for (auto offer = offers_.rbegin(); offer != offers_.rend() && offer->run == runs_.size(); ++offer) {
    if (!best || offer->rate->value() > best->score) best = {offer->token, float(offer->rate->value())};
  }
  return best;
}

void Draft::take_best_offer() {
  const std::optional<ScoredToken> best = best_offer();
  const double rate = best && !sequence_->ends_reply(best->token) ? best->score : 0;
  if (!runs_.empty()) runs_.back().next_rate = rate;
  if (chance() * rate < kLeastChance) return close();
  try {
    advance(best);
  } catch (const GrammarError&) {
    // The model may never go this way.
    close();
  }
}

// Goes on to the next token that the model has to choose.
void Draft::advance(std::optional<ScoredToken> guess) {
  if (guess) {
    if (!append({guess->token}, chance() * guess->score)) return close();
    is_guess_.push_back(true);
  }
  while (grammar() && forced_ == Forced::kScored) {
    const Tokens forced = grammar()->forced();
    if (forced.empty()) break;
    for (const Token token : forced) {
      if (!append({token}, chance())) return close();
      is_guess_.push_back(false);
    }
  }
  if (tokens_.size() == most_tokens_) return close();
  if (!grammar()) return;
  allowed_ = grammar()->allowed();
  choice_ = Choice::after(choice_ ? &*choice_ : nullptr, grammar()->mask_hash(), size());
  if (grammar()->is_slow()) close();
}

// A run that is too long, or that ends the reply, leaves nothing to sample, and is not added.
bool Draft::append(Tokens run, double chance) {
  if (grammar()) {
    if (!ahead_) ahead_ = grammar()->clone();
    for (size_t consumed = 0; consumed < run.size();) {
      ahead_->consume(&run[consumed], run.size() - consumed);
      consumed = run.size();
      if (ahead_->must_end() || tokens_.size() + run.size() > most_tokens_) return false;
      if (forced_ != Forced::kSkipped) break;
      const Tokens forced = ahead_->forced();
      run.insert(run.end(), forced.begin(), forced.end());
    }
  }
  if (tokens_.size() + run.size() > most_tokens_) return false;
  tokens_.insert(tokens_.end(), run.begin(), run.end());
  runs_.push_back({run.size(), chance});
  return true;
}

size_t Draft::guesses(size_t runs) const {
  return std::count(is_guess_.begin(), is_guess_.begin() + runs, true);
}

void Draft::learn(const Tokens& sampled) const {
  for (const Offer& offer : offers_) {
    if (offer.run < sampled.size()) offer.rate->learn(offer.token == sampled[offer.run]);
  }
}

}  // namespace llamaloop
