#pragma once

#include <array>
#include <cstddef>

namespace llamaloop {

// What steps have cost on this machine lately, in milliseconds.
class StepCost {
 public:
  // Unless `is_timed`, batches keep their assumed prices.
  explicit StepCost(bool is_timed = true);

  const bool is_timed;

  void observe(size_t tokens, double milliseconds);
  // After a step that sampled `decisions` tokens in this time, not counting the bulk cost of its other
  // tokens.
  void note_decisions(size_t decisions, double milliseconds);

  double of(size_t tokens) const;
  // One token of a batch that is large enough to waste nothing.
  double bulk() const;
  // What a sampled token costs on average, and so what a right guess saves.
  double decision() const;
  // Drafts are judged against a step without them, so one must be timed now and then.
  bool wants_single_token() const;
  // The prompt tokens that fit in a step. Steps are short while someone is watching a stream, and
  // otherwise just short enough to notice cancellations and arrivals.
  size_t prefill_budget(bool is_short) const;

 private:
  static constexpr size_t kKnots = 7;  // batches of 1, 2, 4 and so on

  void fit_shape(size_t tokens, double error);

  // Depth and load move all sizes together, and fast. The shape belongs to the machine and the model.
  double scale_ = 1;
  std::array<double, kKnots> shape_, samples_{};
  size_t steps_ = 0, steps_since_single_ = 0, last_tokens_ = 0;
  double decisions_, decision_steps_;  // fading sums; the second counts in single-token steps
  double prefill_ms_ = 0;              // for each token, in large batches
};

}  // namespace llamaloop
