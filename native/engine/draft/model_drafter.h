#pragma once

#include <array>

#include "engine/batch.h"
#include "engine/draft/drafter.h"
#include "engine/draft/hidden_rows.h"

namespace llamaloop {

// Guesses with a small network: a draft model, or the model's own prediction head.
//
// It reads only the end of a text, and only when asked, so a long prompt costs it nothing. A lane holds such
// a window, and outlives its sequence as a prefix cache. Drafted tokens go to a copy of the lane that is then
// dropped, so that no kind of memory has to be rewound.
class ModelDrafter : public Drafter {
 public:
  ModelDrafter(const Model& model, const StepCost& cost);

  std::optional<Quote> quote(const Draft& draft) const override;
  void offer(const std::vector<Draft*>& drafts) override;
  void note_step(const Sequence& sequence, size_t position, int row) override;
  void note_end(const Sequence& sequence) override;

 private:
  static constexpr int kConfidenceClasses = 8;

  struct Lane {
    const Sequence* reader = nullptr;
    std::string cache_key;
    size_t start = 0;  // of `tokens` in the text
    Tokens tokens;
    size_t drafted = 0;   // tokens in its copy
    size_t asked_at = 0;  // the reader's passes then
    Clock::time_point last_used;
    std::vector<float> hidden;  // a head's state after the last token that it read
  };

  // The lane that reaches the end of a text soonest, with this start and so many of its tokens.
  struct Route {
    int lane;
    size_t start, kept;
  };

  struct Asked {
    Draft* draft;
    int lane;
    int row = -1;
  };

  std::optional<Route> route_to(const Draft& draft) const;
  int add_text(const Draft& draft, const Route& route);
  int add_drafted(const Draft& draft, int lane);
  int add(Token token, size_t position, int id, bool wants_output, const float* hidden);
  void run_and_offer(std::vector<Asked>& asked);
  void drop_copy(int lane);

  const Model& model_;
  const StepCost& cost_;
  llama_context* context_;
  llama_memory_t memory_;
  int vocabulary_size_;
  bool can_rewind_;
  std::optional<HiddenRows> hidden_rows_;  // for a head
  Batch batch_;
  std::array<Lane, Model::kDraftLanes> lanes_;
  std::vector<float> logits_;
  double assumed_share_, share_;  // a batch's time, against the model's for the same size
  double hit_rate_;
  HitRate rates_[2][kConfidenceClasses];  // by whether an earlier offer agrees
};

}  // namespace llamaloop
