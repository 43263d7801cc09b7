#pragma once

#include <set>

#include "engine/request.h"

namespace llamaloop {

// A request in progress. Prompt, forced and sampled tokens are all just `tokens`: known, and
// evaluated up to `evaluated`. It can leave its slot and resume later from the same state.
class Sequence {
 public:
  // A reader may fall this many tokens behind before its sequence pauses.
  static constexpr size_t kReadAhead = 1024;

  Sequence(Request request, const Vocabulary& vocabulary, size_t context_tokens);

  size_t pending() const { return tokens.size() - evaluated; }
  size_t prompt_length() const { return tokens.size() - generated; }
  bool is_finished() const { return update.finish.has_value(); }
  bool is_paused() const { return generated - acknowledged >= kReadAhead; }
  bool has_slow_grammar() const { return constraint_ && constraint_->is_slow(); }
  // A slow grammar's mask is computed beside the batches, which go on without this sequence.
  void prepare_slow_mask();
  bool awaits_mask() const { return constraint_ && constraint_->is_preparing(); }
  // How many more tokens it may write.
  size_t room() const;

  void add_checkpoint(size_t length);
  void note_admitted();
  void note_prefilled();
  // Samples from one row of logits, and appends the token unless it ends the reply.
  Token sample(const float* logits);
  // The tokens that the grammar leaves no choice about.
  Tokens forced_tokens();
  void append_forced_tokens();
  // Cuts a draft to what the grammar and the limits allow.
  void trim_draft();
  void finish(Finish reason, std::string error = {});

  Request request;
  Tokens tokens;
  size_t evaluated = 0;
  size_t generated = 0;
  size_t acknowledged = 0;
  int slot = -1;
  Tokens draft;  // a guess at what follows `tokens`, for this step only
  // Lengths that later prompts are likely to share. Models that need checkpoints take them there.
  std::set<size_t> checkpoints;
  size_t stable_length = 0;
  bool is_restoring = false;  // it has a slot, which is still being filled from the cache
  bool was_admitted = false;
  bool was_evaluated = false;
  bool was_prefilled = false;
  Update update;  // not yet sent

 private:
  void append(Token token);

  const Vocabulary& vocabulary_;
  size_t context_tokens_;
  Sampler sampler_;
  Tokens replayed_;
  std::optional<Constraint> constraint_;
  Clock::time_point phase_start_ = Clock::now();
};

}  // namespace llamaloop
