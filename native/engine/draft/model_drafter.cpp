#include "engine/draft/model_drafter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/cache/block.h"
#include "llama-ext.h"

namespace llamaloop {
namespace {

// A window starts this long, and starts anew when it fills its lane.
constexpr size_t kFreshTokens = 320;
constexpr size_t kMostTokens = Model::kDraftLaneTokens - Draft::kMostTokens;
constexpr size_t kLargestSharedBatch = 64;
constexpr double kAssumedHitRate = 0.7, kAssumedShare = 0.1;
// Bad figures stop the asking, and with it their own measurement. They fade, so that this is not for good.
constexpr double kForgetting = 0.002;

int copy_of(int lane) { return Model::kDraftLanes + lane; }

}  // namespace

ModelDrafter::ModelDrafter(const Model& model, const StepCost& cost)
    : model_(model),
      cost_(cost),
      context_(model.draft_context()),
      memory_(llama_get_memory(context_)),
      vocabulary_size_(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context_)))),
      can_rewind_(!model.draft || !model.draft->is_recurrent()),
      hidden_rows_(model.draft ? std::nullopt : std::optional<HiddenRows>({model, kFreshTokens})),
      batch_(Model::kBatchTokens, hidden_rows_ ? hidden_rows_->width() : 0),
      logits_(llama_vocab_n_tokens(model.vocab()), -INFINITY),
      assumed_share_(model.draft && cost.is_timed
                         ? double(model.draft->footprint.weight_bytes) / model.footprint.weight_bytes
                         : kAssumedShare),
      share_(assumed_share_),
      hit_rate_(kAssumedHitRate) {
  for (int i = 0; i < kConfidenceClasses; i++) {
    const double confidence = (i + 0.7) / kConfidenceClasses;
    rates_[0][i] = confidence * 0.95;
    rates_[1][i] = 0.5 + confidence / 2;
  }
}

std::optional<ModelDrafter::Route> ModelDrafter::route_to(const Draft& draft) const {
  const Sequence& sequence = draft.sequence();
  const Tokens& text = sequence.tokens;
  const size_t fresh_start = std::max(text.size() - std::min(text.size(), kFreshTokens),
                                      hidden_rows_ ? hidden_rows_->first_readable(sequence) : 0);
  if (fresh_start >= text.size()) return {};
  const auto is_own = [&](const Lane& lane) { return lane.reader == &sequence; };
  const bool has_lane = std::any_of(lanes_.begin(), lanes_.end(), is_own);
  std::optional<Route> best;
  for (int i = 0; i < Model::kDraftLanes; i++) {
    const Lane& lane = lanes_[i];
    if (has_lane ? !is_own(lane) : lane.reader != nullptr) continue;
    Route route{i, fresh_start, 0};
    if (lane.cache_key == sequence.request.cache_key && lane.start < text.size() &&
        text.size() - lane.start <= kMostTokens) {
      // The first guess needs the logits of the text's last token.
      const auto end = text.end() - draft.tokens().empty();
      const size_t kept =
          std::mismatch(lane.tokens.begin(), lane.tokens.end(), text.begin() + lane.start, end).first -
          lane.tokens.begin();
      if (kept > 0 && lane.start + kept >= fresh_start && (can_rewind_ || kept == lane.tokens.size()))
        route = {i, lane.start, kept};
    }
    // Taking over a lane for a few tokens would lose another conversation's.
    const auto merit = [&](const Route& r) {
      return std::pair(r.kept < kWorthwhileTokens ? 0 : r.start + r.kept,
                       -lanes_[r.lane].last_used.time_since_epoch());
    };
    if (!best || merit(route) > merit(*best)) best = route;
  }
  return best;
}

std::optional<Quote> ModelDrafter::quote(const Draft& draft) const {
  const Sequence& sequence = draft.sequence();
  const std::optional<Route> route = sequence.was_prefilled ? route_to(draft) : std::nullopt;
  if (!route) return {};
  const Lane& lane = lanes_[route->lane];
  const size_t unread = sequence.tokens.size() - route->start - route->kept;
  const size_t drafted = draft.tokens().size() - (unread == 0 ? lane.drafted : 0);
  // A head can go on only from its own last state.
  if (hidden_rows_ && drafted != (unread == 0)) return {};

  const auto ms = [&](size_t tokens) { return tokens > 0 ? share_ * cost_.of(tokens) : 0; };
  // Catching up serves the steps to come, of which there may be more than have passed without it.
  const size_t waited = sequence.update.tally.passes - (lane.reader ? lane.asked_at : 0);
  const double behind_ms = ms(unread) + ms(drafted) - ms(1);
  return Quote{ms(1), behind_ms / std::min(3 * std::max<size_t>(waited, 1) - 2, sequence.room()), hit_rate_};
}

void ModelDrafter::offer(const std::vector<Draft*>& drafts) try {
  std::vector<Asked> asked;
  for (Draft* draft : drafts) {
    const std::optional<Route> route = route_to(*draft);
    // What does not fit waits for the next step.
    if (route && batch_.size() + draft->size() - route->start - route->kept <= Model::kBatchTokens)
      asked.push_back({draft, route->lane, add_text(*draft, *route)});
  }
  run_and_offer(asked);
  for (Asked& one : asked) one.row = add_drafted(*one.draft, one.lane);
  run_and_offer(asked);
} catch (const std::exception&) {
  batch_.clear();
  llama_memory_clear(memory_, false);
  lanes_ = {};
  throw;
}

// Gives the row of the logits that the draft needs, or -1 if they come after drafted tokens.
int ModelDrafter::add_text(const Draft& draft, const Route& route) {
  const Sequence& sequence = draft.sequence();
  const Tokens& text = sequence.tokens;
  Lane& lane = lanes_[route.lane];
  if (route.kept < lane.tokens.size() && !llama_memory_seq_rm(memory_, route.lane, route.kept, -1))
    throw std::runtime_error("the drafter's cache cannot be rewound");
  lane.reader = &sequence;
  lane.cache_key = sequence.request.cache_key;
  lane.start = route.start;
  lane.tokens.assign(text.begin() + route.start, text.end());
  lane.asked_at = sequence.update.tally.passes;
  lane.last_used = Clock::now();

  int row = -1;
  for (size_t i = route.kept; i < lane.tokens.size(); i++) {
    const bool is_output = i + 1 == lane.tokens.size() && draft.tokens().empty();
    // Models lean on the token that opens a text, so a window keeps it.
    const Token token = i == 0 && !hidden_rows_ ? text[0] : lane.tokens[i];
    const int added = add(token, i, route.lane, is_output,
                          hidden_rows_ ? hidden_rows_->before(sequence, lane.start + i) : nullptr);
    if (is_output) row = added;
  }
  return row;
}

int ModelDrafter::add_drafted(const Draft& draft, int index) {
  Lane& lane = lanes_[index];
  const Tokens& drafted = draft.tokens();
  if (lane.drafted == 0 && !drafted.empty()) llama_memory_seq_cp(memory_, index, copy_of(index), -1, -1);
  int row = -1;
  for (size_t& i = lane.drafted; i < drafted.size(); i++)
    row =
        add(drafted[i], lane.tokens.size() + i, copy_of(index), i + 1 == drafted.size(), lane.hidden.data());
  return row;
}

int ModelDrafter::add(Token token, size_t position, int id, bool wants_output, const float* hidden) {
  return batch_.add(!is_image_cell(token) && token < vocabulary_size_ ? token : 0, position, id, wants_output,
                    hidden);
}

void ModelDrafter::run_and_offer(std::vector<Asked>& asked) {
  if (batch_.size() == 0) return;
  const double share = batch_.run(model_, context_) / cost_.of(batch_.size());
  if (cost_.is_timed && size_t(batch_.size()) <= kLargestSharedBatch)
    share_ += (std::min(share, 2 * share_) - share_) * 0.1;
  batch_.clear();
  for (const auto& [draft, lane, row] : asked) {
    if (row < 0) continue;
    std::copy_n(llama_get_logits_ith(context_, row), std::min<size_t>(vocabulary_size_, logits_.size()),
                logits_.begin());
    const ScoredToken guess =
        draft->sequence().predict(logits_.data(), draft->allowed(), draft->tokens().size());
    const std::optional<ScoredToken> rival = draft->best_offer();
    HitRate& rate = rates_[rival && rival->token == guess.token]
                          [std::min<int>(guess.score * kConfidenceClasses, kConfidenceClasses - 1)];
    draft->offer(guess.token, rate);
    hit_rate_ += (rate.value() - hit_rate_) * 0.02;
    if (!hidden_rows_) continue;
    const float* state = llama_get_embeddings_nextn_ith(context_, row);
    lanes_[lane].hidden.assign(state, state + hidden_rows_->width());
  }
}

void ModelDrafter::drop_copy(int lane) {
  if (std::exchange(lanes_[lane].drafted, 0) > 0) llama_memory_seq_rm(memory_, copy_of(lane), -1, -1);
}

void ModelDrafter::note_step(const Sequence& sequence, size_t position, int row) {
  for (int lane = 0; lane < Model::kDraftLanes; lane++) drop_copy(lane);
  if (hidden_rows_) hidden_rows_->note_step(sequence, position, row);
  share_ += (assumed_share_ - share_) * kForgetting;
  hit_rate_ += (kAssumedHitRate - hit_rate_) * kForgetting;
}

void ModelDrafter::note_end(const Sequence& sequence) {
  if (hidden_rows_) hidden_rows_->note_end(sequence);
  for (int lane = 0; lane < Model::kDraftLanes; lane++) {
    if (lanes_[lane].reader != &sequence) continue;
    drop_copy(lane);
    lanes_[lane].reader = nullptr;
  }
}

}  // namespace llamaloop
