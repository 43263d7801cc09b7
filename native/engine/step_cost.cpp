#include "engine/step_cost.h"

#include <algorithm>
#include <cmath>

#include "engine/scheduler.h"

namespace llamaloop {
namespace {

constexpr double kStreamingStepMs = 300;
constexpr double kQuietStepMs = 2000;
constexpr size_t kFewestPrefillTokens = 4;
constexpr size_t kWarmUpSteps = 3, kStepsBetweenSingles = 100;
// A recent CPU's. It errs on the cheap side, since a size that seems dear is never tried.
constexpr std::array kAssumedShape{1.0, 1.05, 1.15, 1.35, 2.2, 4.2, 8.2};
constexpr double kScaleRate = 0.4, kLeastShapeRate = 0.08, kForgetting = 0.001, kDecisionFading = 0.85;
// One stall says little.
constexpr double kLargestLogError = 0.7;

// The knot at or below a size, and how far the size is on the way to the next.
std::pair<size_t, double> knot_of(size_t tokens) {
  const size_t knot = std::min<size_t>(std::ilogb(tokens), kAssumedShape.size() - 2);
  return {knot, double(tokens) / (1 << knot) - 1};
}

}  // namespace

StepCost::StepCost(bool timed)
    : is_timed(timed), shape_(kAssumedShape), decisions_(1), decision_steps_(0.6) {}

void StepCost::observe(size_t tokens, double milliseconds) {
  steps_since_single_ = tokens == 1 ? 0 : steps_since_single_ + 1;
  // The first steps also pay for memory that is new.
  if (steps_++ < (is_timed ? kWarmUpSteps : 1)) {
    scale_ *= milliseconds / of(tokens);
  } else if (is_timed && tokens <= 1 << (kKnots - 1)) {
    const double error = std::clamp(std::log(milliseconds / of(tokens)), -kLargestLogError, kLargestLogError);
    scale_ *= std::exp(error * kScaleRate);
    // One size over again says nothing about the others.
    if (tokens != last_tokens_) fit_shape(tokens, error);
  }
  last_tokens_ = tokens;
  for (size_t k = 1; k < kKnots; k++) shape_[k] += (shape_[0] * kAssumedShape[k] - shape_[k]) * kForgetting;
  if (tokens == 1 || (tokens < kFewestPrefillTokens * 2 && prefill_ms_ > 0)) return;
  prefill_ms_ += (milliseconds / tokens - prefill_ms_) * (prefill_ms_ == 0 ? 1 : 0.3);
  // Tokens get dearer as a prompt gets deeper, so a rise counts at once.
  prefill_ms_ = std::max(prefill_ms_, (milliseconds - of(1)) / (tokens - 1));
}

void StepCost::fit_shape(size_t tokens, double error) {
  const auto [below, way] = knot_of(tokens);
  for (const auto& [knot, weight] : {std::pair(below, 1 - way), std::pair(below + 1, way)}) {
    shape_[knot] *= std::exp(error * weight * std::max(kLeastShapeRate, 1 / (3 + samples_[knot])));
    samples_[knot] += weight;
  }
  // Twice the tokens take no less time, and no more than twice as much.
  const size_t nearest = below + (way > 0.5);
  for (size_t k = nearest + 1; k < kKnots; k++)
    shape_[k] = std::clamp(shape_[k], shape_[k - 1], 2 * shape_[k - 1]);
  for (size_t k = nearest; k-- > 0;) shape_[k] = std::clamp(shape_[k], shape_[k + 1] / 2, shape_[k + 1]);
}

void StepCost::note_decisions(size_t decisions, double milliseconds) {
  decisions_ = decisions_ * kDecisionFading + decisions;
  decision_steps_ = decision_steps_ * kDecisionFading + milliseconds / of(1);
}

double StepCost::of(size_t tokens) const {
  constexpr size_t kLargest = 1 << (kKnots - 1);
  if (tokens > kLargest) return of(kLargest) + (tokens - kLargest) * bulk();
  const auto [below, way] = knot_of(tokens);
  return scale_ * (shape_[below] * (1 - way) + shape_[below + 1] * way);
}

double StepCost::bulk() const { return of(1 << (kKnots - 1)) / (1 << (kKnots - 1)); }

double StepCost::decision() const {
  // Beside a prompt, decisions seem to cost nothing, but a stream still gains from a right guess.
  return std::min(of(1), std::max(of(1) * decision_steps_ / decisions_, 1.5 * bulk()));
}

bool StepCost::wants_single_token() const { return steps_since_single_ >= kStepsBetweenSingles; }

size_t StepCost::prefill_budget(bool is_short) const {
  if (prefill_ms_ == 0) return kFirstPrefillTokens;
  // On a machine where one token outlasts the target, prompts still get half the time.
  const double spare_ms = std::max(is_short ? kStreamingStepMs : kQuietStepMs, of(1));
  return std::max(static_cast<size_t>(spare_ms / prefill_ms_),
                  is_short ? kFewestPrefillTokens : kFirstPrefillTokens);
}

}  // namespace llamaloop
