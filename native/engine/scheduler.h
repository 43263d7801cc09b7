#pragma once

#include <cstdint>
#include <vector>

#include "engine/step_cost.h"

namespace llamaloop {

constexpr size_t kFirstPrefillTokens = 64;

struct Demand {
  size_t pending = 0;         // known tokens that may be evaluated in this step
  bool is_streaming = false;  // past its prompt
};

// Divides a batch's known tokens among `demands`, which are in order of arrival.
std::vector<size_t> plan_step(const std::vector<Demand>& demands, size_t batch_tokens, size_t prefill_tokens);

// Drafted tokens that stand or fall together: a guess, and what the grammar forces after it. The next token
// is sampled from the logits of the last.
struct Run {
  size_t tokens;
  double chance;         // that it and all before it are right
  double next_rate = 1;  // how likely the token after it is to be guessed too, if that is known
};

// A sequence that this step brings to the end of its text, and what might follow.
struct Bid {
  size_t known;
  std::vector<Run> runs;
  // After a wrong draft that is longer than this, the step's right tokens are evaluated again.
  size_t rollback_tokens = SIZE_MAX;
};

struct Room {
  size_t used;  // by known tokens
  size_t tokens;
  size_t logit_rows;
};

struct Purchase {
  std::vector<size_t> runs;  // for each bid
  double saved_ms = 0;       // as expected
};

// Adds runs to a batch while they are expected to save more time than they take.
Purchase buy_drafts(const std::vector<Bid>& bids, const Room& room, const StepCost& cost);

}  // namespace llamaloop
