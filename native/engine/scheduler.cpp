#include "engine/scheduler.h"

#include <algorithm>

namespace llamaloop {
namespace {

struct Prefix {
  size_t tokens = 0;
  double worth_ms = 0;
};

// For no run, the first, the first two, and so on.
std::vector<Prefix> prefixes_of(const Bid& bid, const StepCost& cost) {
  const double bulk_ms = cost.bulk();
  std::vector<Prefix> prefixes(1);
  Prefix whole;
  double right_tokens = 0;
  for (const Run& run : bid.runs) {
    whole.tokens += run.tokens;
    // Where a step must end anyway, to get there saves a whole one.
    const double decision_ms =
        std::max(cost.decision(), bulk_ms + (cost.of(1) - bulk_ms) * (1 - run.next_rate));
    whole.worth_ms += run.chance * (decision_ms + (run.tokens - 1) * bulk_ms);
    right_tokens += run.chance * run.tokens;
    const double replayed = (1 - run.chance) * bid.known + right_tokens - run.chance * whole.tokens;
    prefixes.push_back(
        {whole.tokens, whole.worth_ms - (whole.tokens > bid.rollback_tokens ? replayed * bulk_ms : 0)});
  }
  return prefixes;
}

}  // namespace

std::vector<size_t> plan_step(const std::vector<Demand>& demands, size_t batch_tokens,
                              size_t prefill_tokens) {
  std::vector<size_t> grants(demands.size());
  size_t used = 0;
  const auto give = [&](size_t i, size_t most) {
    const size_t count = std::min({most, demands[i].pending - grants[i], batch_tokens - used});
    grants[i] += count;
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
    prefill_tokens -= give(prompts[0], (prefill_tokens + 1) / 2);
    std::stable_sort(prompts.begin(), prompts.end(),
                     [&](size_t a, size_t b) { return demands[a].pending < demands[b].pending; });
    for (size_t i : prompts) prefill_tokens -= give(i, prefill_tokens);
  }
  return grants;
}

Purchase buy_drafts(const std::vector<Bid>& bids, const Room& room, const StepCost& cost) {
  std::vector<std::vector<Prefix>> prefixes;
  for (const Bid& bid : bids) prefixes.push_back(prefixes_of(bid, cost));
  Purchase purchase{std::vector<size_t>(bids.size())};
  for (size_t used = room.used, rows = bids.size();;) {
    // A long run may not pay by itself, and yet lead to short ones that do.
    struct {
      size_t bid = 0, runs = 0, tokens = 0;
      double saved_ms = 0, merit = 0;
    } best;
    for (size_t i = 0; i < bids.size(); i++) {
      const size_t bought = purchase.runs[i];
      for (size_t runs = 1; bought + runs < prefixes[i].size() && rows + runs <= room.logit_rows; runs++) {
        const Prefix &from = prefixes[i][bought], &to = prefixes[i][bought + runs];
        const size_t tokens = to.tokens - from.tokens;
        if (used + tokens > room.tokens) break;
        const double saved_ms = to.worth_ms - from.worth_ms - (cost.of(used + tokens) - cost.of(used));
        // What is certain is bought whatever the timings say, so that such batches repeat.
        const double merit = bids[i].runs[bought + runs - 1].chance == 1 ? 1e9 : saved_ms / tokens;
        if (merit > best.merit) best = {i, runs, tokens, saved_ms, merit};
      }
    }
    if (best.runs == 0) return purchase;
    purchase.runs[best.bid] += best.runs;
    purchase.saved_ms += best.saved_ms;
    used += best.tokens;
    rows += best.runs;
  }
}

}  // namespace llamaloop
