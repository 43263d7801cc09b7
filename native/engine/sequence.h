#pragma once

#include <set>

#include "engine/image/cells.h"
#include "engine/request.h"

namespace llamaloop {

// A token that was sampled under a grammar.
struct Choice {
  static Choice after(const Choice* last, uint64_t mask_hash, size_t position) {
    const bool stays = last && last->mask_hash == mask_hash && last->position + 1 == position;
    return {mask_hash, position, stays ? last->repeats + 1 : 0};
  }

  uint64_t mask_hash;
  size_t position;
  size_t repeats;  // how many tokens just before it had the same mask
  Token token = 0;
};

// A request in progress. Prompt, forced and sampled tokens are all just `tokens`: known, and
// evaluated up to `evaluated`. It can leave its slot and resume later from the same state.
class Sequence {
 public:
  // A reader may fall this many tokens behind before its sequence pauses.
  static constexpr size_t kReadAhead = 1024;

  Sequence(Request request, const Vocabulary& vocabulary, size_t context_tokens, Projector* projector);

  size_t pending() const { return tokens.size() - evaluated; }
  size_t prompt_length() const { return tokens.size() - generated; }
  bool is_finished() const { return update.finish.has_value(); }
  bool is_paused() const { return generated - acknowledged >= kReadAhead; }
  bool has_slow_grammar() const { return constraint_ && constraint_->is_slow(); }
  // A slow grammar's mask is computed beside the batches, which go on without this sequence.
  void prepare_slow_mask();
  bool awaits_mask() const { return constraint_ && constraint_->is_preparing(); }
  bool is_at_image() const { return is_image_cell(tokens[evaluated]); }
  // Whether another thread is at work for it.
  bool is_in_use() const { return awaits_mask() || images.is_encoding(); }
  // Null without a grammar.
  Constraint* constraint() { return constraint_ ? &*constraint_ : nullptr; }
  bool ends_reply(Token token) const { return vocabulary_.ends_reply(token); }
  // How many more tokens it may write.
  size_t room() const;

  void add_checkpoint(size_t length);
  void note_admitted();
  void note_prefilled();
  // Samples from one row of logits, and appends the token unless it ends the reply.
  Token sample(const float* logits);
  // The token that a drafter's logits would give, `ahead` tokens after the next.
  ScoredToken predict(const float* logits, const uint32_t* allowed, size_t ahead);
  // Those that the grammar leaves no choice about.
  void append_forced_tokens();
  void finish(Finish reason, std::string error = {});

  Request request;
  Tokens tokens;
  ImageReader images;
  size_t evaluated = 0;
  size_t generated = 0;
  size_t acknowledged = 0;
  int slot = -1;
  std::vector<Choice> choices;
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
  Tokens forced_tokens();

  const Vocabulary& vocabulary_;
  size_t context_tokens_;
  Sampler sampler_;
  Tokens replayed_;
  std::optional<Constraint> constraint_;
  Clock::time_point phase_start_ = Clock::now();
};

}  // namespace llamaloop
