#pragma once

#include "engine/draft/drafter.h"
#include "engine/model.h"

namespace llamaloop {

// Grows a step's drafts together, asking each drafter only where its quote is expected to pay.
class Drafting {
 public:
  Drafting(const Model& model, const Vocabulary& vocabulary, const StepCost& cost);

  // `drafts` has an entry for each bid, null where there is no draft. Leaves their runs in `bids`.
  void extend(const std::vector<Draft*>& drafts, std::vector<Bid>& bids, const Room& room);
  void note_step(const Sequence& sequence, size_t position, int row);
  void note_end(const Sequence& sequence);

 private:
  std::vector<Draft*> worth_asking(const Drafter& drafter, const std::vector<Draft*>& drafts,
                                   std::vector<Bid> bids, const Room& room) const;

  const StepCost& cost_;
  std::vector<std::unique_ptr<Drafter>> drafters_;  // cheapest first
};

}  // namespace llamaloop
