#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>

namespace llamaloop {
namespace {

constexpr double kStreamingStepMs = 300;
constexpr double kQuietStepMs = 2000;
constexpr size_t kSmallBatch = 16;
constexpr size_t kFirstPrefillTokens = 64;
constexpr size_t kFewestPrefillTokens = 4;
constexpr double kAssumedExtraShare = 0.25;
constexpr double kFading = 0.99;

void blend(double& average, double sample) { average += (sample - average) * (average == 0 ? 1 : 0.3); }

// Adds drafted tokens, likeliest first, while each raises the tokens expected per unit of time.
void grant_drafts(const std::vector<Demand>& demands, const StepLimits& limits, size_t used,
                  std::vector<Grant>& grants) {
  double expected = static_cast<double>(used);
  for (size_t rows = demands.size(); used < limits.tokens && rows < limits.logit_rows; rows++, used++) {
    Grant* best = nullptr;
    double chance = 0;
    for (size_t i = 0; i < demands.size(); i++) {
      const auto& draft = demands[i].draft;
      if (grants[i].known < demands[i].pending || grants[i].drafted == draft.size()) continue;
      if (draft[grants[i].drafted] > chance) {
        chance = draft[grants[i].drafted];
        best = &grants[i];
      }
    }
    const double time = 1 + limits.extra_token_share * (used - 1);
    if (!best || (chance < 1 && chance * time <= limits.extra_token_share * expected)) return;
    best->drafted++;
    expected += chance;
  }
}

}  // namespace

void StepCost::observe(size_t tokens, double milliseconds) {
  if (tokens == 1) {
    blend(single_ms_, milliseconds);
    // A high cost stops drafts, and with them its own measurement. It fades, so that one stall is not for
    // good.
    if (extra_ms_ > kAssumedExtraShare * single_ms_) extra_ms_ = std::min(extra_ms_, single_ms_) * kFading;
    return;
  }
  const double each = std::max(milliseconds - single_ms_, milliseconds / 100) / (tokens - 1);
  if (tokens <= kSmallBatch && single_ms_ > 0) blend(extra_ms_, each);
  if (tokens >= kFewestPrefillTokens * 2 || prefill_ms_ == 0) {
    // Tokens get dearer as a prompt gets deeper, so a rise counts at once.
    blend(prefill_ms_, milliseconds / tokens);
    prefill_ms_ = std::max(prefill_ms_, each);
  }
}

size_t StepCost::prefill_budget(bool is_short) const {
  if (prefill_ms_ == 0) return kFirstPrefillTokens;
  // On a machine where one token outlasts the target, prompts still get half the time.
  const double spare_ms = std::max(is_short ? kStreamingStepMs : kQuietStepMs, single_ms_);
  return std::max(static_cast<size_t>(spare_ms / prefill_ms_),
                  is_short ? kFewestPrefillTokens : kFirstPrefillTokens);
}

double StepCost::extra_token_share() const {
  return extra_ms_ > 0 ? std::min(extra_ms_ / single_ms_, 1.0) : kAssumedExtraShare;
}

std::vector<Grant> plan_step(const std::vector<Demand>& demands, const StepLimits& limits) {
  std::vector<Grant> grants(demands.size());
  size_t used = 0;
  const auto give = [&](size_t i, size_t most) {
    const size_t count = std::min({most, demands[i].pending - grants[i].known, limits.tokens - used});
    grants[i].known += count;
    used += count;
    return count;
  };

  std::vector<size_t> prompts;
  for (size_t i = 0; i < demands.size(); i++) {
    // A resumed stream may have its whole text to evaluate again; that is prefill.
    if (demands[i].is_streaming && demands[i].pending <= kFirstPrefillTokens) {
      give(i, demands[i].pending);
    } else {
      prompts.push_back(i);
    }
  }

  if (!prompts.empty()) {
    // The oldest prompt has half the budget, so it cannot starve. Short ones come next, so they do
    // not wait behind it.
    size_t budget = limits.prefill_tokens;
    budget -= give(prompts[0], (budget + 1) / 2);
    std::stable_sort(prompts.begin(), prompts.end(),
                     [&](size_t a, size_t b) { return demands[a].pending < demands[b].pending; });
    for (size_t i : prompts) budget -= give(i, budget);
  }
  if (used > 0) grant_drafts(demands, limits, used, grants);
  return grants;
}

}  // namespace llamaloop
