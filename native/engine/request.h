#pragma once

#include <optional>
#include <string>

#include "engine/constraint.h"
#include "engine/sampler.h"

namespace llamaloop {

struct Request {
  RequestId id = 0;
  std::string scope;  // requests share cached text only within a scope
  Tokens prompt;
  size_t max_tokens = 0;
  Sampling sampling;
  int top_logprobs = -1;  // -1 for no logprobs at all

  std::shared_ptr<const Constraint> grammar;
  size_t replayed = 0;  // the grammar starts this many tokens before the end of the prompt

  // Prompt lengths that later prompts are likely to share. Models that cannot rewind save there.
  std::vector<size_t> checkpoints;
  // The system-and-tools prefix. If the caller has it stored, the engine may ask for it; if not,
  // the engine hands it over.
  size_t stable_prefix = 0;
  bool stable_prefix_is_stored = false;

  Tokens draft_hints;  // text that the reply may repeat, in a form that the prompt lacks
};

struct Logprobs {
  float chosen;
  std::vector<ScoredToken> top;
};

enum class Finish { kStop, kLength, kCancelled, kError };

struct Tally {
  size_t cached = 0;    // prompt tokens that were not evaluated
  size_t diverged = 0;  // where the prompt left the closest cached sequence; 0 if it only extended it
  size_t forced = 0, drafted = 0, accepted = 0;
  double queue_ms = 0, prompt_ms = 0, predicted_ms = 0;
};

// What one step did for one request. The update with `finish` is its last.
struct Update {
  RequestId id = 0;
  Tokens tokens;
  std::vector<Logprobs> logprobs;  // one for each token, if asked for
  bool wants_stored_prefix = false;
  std::shared_ptr<State> prefix_to_store;
  std::optional<Finish> finish;
  std::string error;
  bool grammar_is_at_fault = false;
  Tally tally;
};

}  // namespace llamaloop
