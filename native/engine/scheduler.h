#pragma once

#include <cstddef>
#include <vector>

namespace llamaloop {

// What steps have cost on this machine lately.
class StepCost {
 public:
  void observe(size_t tokens, double milliseconds);

  // The prompt tokens that fit in a step. Steps are short while someone is watching a stream, and
  // otherwise just short enough to notice cancellations and arrivals.
  size_t prefill_budget(bool is_short) const;
  // One more token in a small batch, as a share of a step that has a single token.
  double extra_token_share() const;

 private:
  double single_ms_ = 0;
  double extra_ms_ = 0;    // for each token after the first, in small batches
  double prefill_ms_ = 0;  // for each token, in large ones
};

struct Demand {
  size_t pending = 0;         // known tokens that may be evaluated in this step
  bool is_streaming = false;  // past its prompt
  std::vector<double> draft;  // for each drafted token, the chance that it and all before it are right
};

struct Grant {
  size_t known = 0;
  size_t drafted = 0;
};

struct StepLimits {
  size_t tokens;
  size_t logit_rows;
  size_t prefill_tokens;
  double extra_token_share;
};

// Divides one batch among `demands`, which are in order of arrival.
std::vector<Grant> plan_step(const std::vector<Demand>& demands, const StepLimits& limits);

}  // namespace llamaloop
