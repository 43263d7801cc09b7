#include "engine/draft/drafting.h"

#include <algorithm>

#include "engine/draft/call_drafter.h"
#include "engine/draft/model_drafter.h"
#include "engine/draft/text_drafter.h"

namespace llamaloop {
namespace {

bool is_open(const Draft* draft) { return draft && draft->is_open(); }

}  // namespace

Drafting::Drafting(const Model& model, const Vocabulary& vocabulary, const StepCost& cost) : cost_(cost) {
  drafters_.push_back(std::make_unique<CallDrafter>(vocabulary));
  drafters_.push_back(std::make_unique<TextDrafter>());
  if (model.draft_context()) drafters_.push_back(std::make_unique<ModelDrafter>(model, cost));
}

void Drafting::extend(const std::vector<Draft*>& drafts, std::vector<Bid>& bids, const Room& room) {
  while (std::any_of(drafts.begin(), drafts.end(), is_open)) {
    for (const auto& drafter : drafters_) {
      const std::vector<Draft*> asked = worth_asking(*drafter, drafts, bids, room);
      try {
        if (!asked.empty()) drafter->offer(asked);
      } catch (const std::exception&) {
        // Replies go on without these guesses.
        for (Draft* draft : asked) draft->close();
      }
    }
    for (size_t i = 0; i < drafts.size(); i++) {
      if (!is_open(drafts[i])) continue;
      drafts[i]->take_best_offer();
      bids[i].runs = drafts[i]->runs();
    }
  }
}

// Compares the purchase on the offers so far with one on the drafter's usual hit rate.
std::vector<Draft*> Drafting::worth_asking(const Drafter& drafter, const std::vector<Draft*>& drafts,
                                           std::vector<Bid> bids, const Room& room) const {
  std::vector<Draft*> asked;
  std::vector<std::pair<size_t, Quote>> priced;
  for (size_t i = 0; i < drafts.size(); i++) {
    const std::optional<Quote> quote = is_open(drafts[i]) ? drafter.quote(*drafts[i]) : std::nullopt;
    if (!quote) continue;
    const std::optional<ScoredToken> best = drafts[i]->best_offer();
    const double rate = best ? best->score : 0;
    bids[i].runs.push_back({1, drafts[i]->chance() * rate});
    if (quote->step_ms == 0) {
      asked.push_back(drafts[i]);
    } else if (quote->own_ms < drafts[i]->chance() * (quote->hit_rate - rate) * cost_.decision()) {
      priced.emplace_back(i, *quote);
    }
  }
  if (priced.empty()) return asked;

  double price_ms = buy_drafts(bids, room, cost_).saved_ms + priced[0].second.step_ms;
  for (const auto& [i, quote] : priced) bids[i].runs.back().chance = drafts[i]->chance() * quote.hit_rate;
  const Purchase hoped = buy_drafts(bids, room, cost_);
  for (const auto& [i, quote] : priced) {
    if (hoped.runs[i] < bids[i].runs.size()) continue;
    asked.push_back(drafts[i]);
    price_ms += quote.own_ms;
  }
  return hoped.saved_ms > price_ms ? asked : std::vector<Draft*>{};
}

void Drafting::note_step(const Sequence& sequence, size_t position, int row) {
  for (const auto& drafter : drafters_) drafter->note_step(sequence, position, row);
}

void Drafting::note_end(const Sequence& sequence) {
  for (const auto& drafter : drafters_) drafter->note_end(sequence);
}

}  // namespace llamaloop
