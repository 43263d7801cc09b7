#include "engine/sequence.h"

#include <algorithm>

#include "engine/cache/block.h"

namespace llamaloop {

Sequence::Sequence(Request from, const Vocabulary& vocabulary, size_t context_tokens, Projector* projector)
    : request(std::move(from)),
      tokens(std::move(request.prompt)),
      images(projector, std::move(request.images)),
      vocabulary_(vocabulary),
      context_tokens_(context_tokens),
      sampler_(std::move(request.sampling), vocabulary.suppressed()),
      replayed_(tokens.end() - request.replayed, tokens.end()) {
  update.id = request.id;
  const auto& chunks = request.chunks;
  // The same raw text may come again.
  if (chunks.empty()) add_checkpoint(tokens.size() - 1);
  size_t later = 0;
  for (auto chunk = chunks.rbegin(); chunk != chunks.rend(); ++chunk) {
    if (chunk->is_stable) stable_length = std::max(stable_length, chunk->end);
    // Each costs a copy, so in a long history they thin out toward its start.
    const size_t spacing = std::max(kBlockTokens, (tokens.size() - chunk->end) / 3);
    if (!chunk->is_stable && later > 0 && later - chunk->end < spacing) continue;
    add_checkpoint(later = chunk->end);
  }
}

void Sequence::add_checkpoint(size_t length) {
  if (length >= prompt_length()) return;
  length = cut_point(tokens, length);
  if (length >= kWorthwhileTokens) checkpoints.insert(length);
}

size_t Sequence::room() const {
  return std::min(request.max_tokens - generated, context_tokens_ - tokens.size());
}

void Sequence::note_admitted() {
  if (was_admitted) return;
  was_admitted = true;
  update.tally.queue_ms = milliseconds_since(phase_start_);
  phase_start_ = Clock::now();
  if (!request.grammar) return;
  constraint_ = request.grammar->clone();
  constraint_->consume(replayed_.data(), replayed_.size());
}

void Sequence::note_prefilled() {
  if (was_prefilled) return;
  was_prefilled = true;
  // Forced tokens were evaluated beside the prompt's, and their share of that time is the reply's.
  const Clock::duration elapsed = Clock::now() - phase_start_;
  const size_t evaluated_here = std::max(tokens.size() - update.tally.cached, generated + 1);
  const Clock::duration prompt = elapsed - elapsed * generated / evaluated_here;
  update.tally.prompt_ms = std::chrono::duration<double, std::milli>(prompt).count();
  phase_start_ += prompt;
}

void Sequence::prepare_slow_mask() {
  if (has_slow_grammar()) constraint_->prepare_mask();
}

Token Sequence::sample(const float* logits) {
  const int size = vocabulary_.size();
  const Token token = sampler_.sample(logits, size, constraint_ ? constraint_->allowed() : nullptr, tokens);
  if (constraint_) {
    choices.push_back(
        Choice::after(choices.empty() ? nullptr : &choices.back(), constraint_->mask_hash(), tokens.size()));
    choices.back().token = token;
  }
  if (ends_reply(token)) {
    finish(Finish::kStop);
    return token;
  }
  if (request.top_logprobs >= 0) {
    const float normalizer = log_normalizer(logits, size);
    Logprobs logprobs{logits[token] - normalizer, best_tokens(logits, size, nullptr, request.top_logprobs)};
    for (ScoredToken& alternative : logprobs.top) alternative.score -= normalizer;
    update.logprobs.push_back(std::move(logprobs));
  }
  append(token);
  return token;
}

ScoredToken Sequence::predict(const float* logits, const uint32_t* allowed, size_t ahead) {
  return sampler_.predict(logits, vocabulary_.size(), allowed, tokens, ahead);
}

void Sequence::append(Token token) {
  if (constraint_) constraint_->consume(&token, 1);
  sampler_.record(token);
  tokens.push_back(token);
  update.tokens.push_back(token);
  generated++;
  if (constraint_ && constraint_->must_end()) {
    finish(Finish::kStop);
  } else if (room() == 0) {
    finish(Finish::kLength);
  }
}

Tokens Sequence::forced_tokens() { return constraint_ && !is_finished() ? constraint_->forced() : Tokens{}; }

void Sequence::append_forced_tokens() {
  for (Tokens run = forced_tokens(); !run.empty(); run = forced_tokens()) {
    for (size_t i = 0; i < run.size() && !is_finished(); i++) {
      update.tally.forced++;
      append(run[i]);
    }
  }
}

void Sequence::finish(Finish reason, std::string error) {
  if (is_finished()) return;
  images.cancel();
  update.finish = reason;
  update.error = std::move(error);
  Tally& tally = update.tally;
  (!was_admitted    ? tally.queue_ms
   : !was_prefilled ? tally.prompt_ms
                    : tally.predicted_ms) = milliseconds_since(phase_start_);
}

}  // namespace llamaloop
