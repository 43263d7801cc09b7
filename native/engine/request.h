#pragma once

#include <optional>
#include <string>

#include "engine/constraint.h"
#include "engine/image/image_reader.h"
#include "engine/sampler.h"

namespace llamaloop {

// A part of a prompt: the tools, the system text, or a message.
struct Chunk {
  size_t end = 0;          // the prompt's length up to here
  bool is_stable = false;  // it and all before it hold nothing of a conversation
};

struct Request {
  RequestId id = 0;
  std::string scope;      // whose request it is
  std::string cache_key;  // the scope, and all but the tokens that its cells depend on
  Tokens prompt;
  std::vector<Chunk> chunks;  // what follows the last one is the start of the reply; none for a raw text
  std::vector<PlacedImage> images;  // in order
  AdapterScales adapters;
  size_t max_tokens = 0;
  Sampling sampling;
  int top_logprobs = -1;  // -1 for no logprobs at all

  std::shared_ptr<const Constraint> grammar;
  size_t replayed = 0;  // the grammar starts this many tokens before the end of the prompt

  Tokens draft_hints;  // text that the reply may repeat, in a form that the prompt lacks
};

struct Logprobs {
  float chosen;
  std::vector<ScoredToken> top;
};

enum class Finish { kStop, kLength, kCancelled, kError };

// Why more of a prompt was not cached.
enum class Miss {
  kNone,          // the rest is new
  kChanged,       // it differs from the closest earlier text
  kEvicted,       // more was the same, but there had been no room to keep it
  kNoCheckpoint,  // more was the same, but this model's memory could not go back there
};

struct Tally {
  size_t cached = 0;  // prompt tokens that were not evaluated
  Miss miss = Miss::kNone;
  size_t missed_at = 0;
  size_t forced = 0, drafted = 0, accepted = 0;
  size_t passes = 0;  // batches of the model that the reply was sampled from
  double queue_ms = 0, prompt_ms = 0, predicted_ms = 0;
};

// What one step did for one request. The update with `finish` is its last.
struct Update {
  RequestId id = 0;
  Tokens tokens;
  std::vector<Logprobs> logprobs;  // one for each token, if asked for
  std::optional<Finish> finish;
  std::string error;
  bool grammar_is_at_fault = false;
  Tally tally;
};

}  // namespace llamaloop
