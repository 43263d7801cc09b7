#pragma once

#include "engine/draft/draft.h"

namespace llamaloop {

// What asking a drafter for a draft's next token would take and give.
struct Quote {
  double step_ms = 0;  // paid once for all drafts that are asked together
  double own_ms = 0;
  double hit_rate = 1;
};

// A source of guesses. A wrong guess costs time and nothing else, so none has to be careful.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Empty if it has nothing to say about this draft. One that costs nothing is always asked.
  virtual std::optional<Quote> quote(const Draft&) const { return Quote{}; }
  // Makes offers for the next token of each draft.
  virtual void offer(const std::vector<Draft*>& drafts) = 0;

  // The last batch, from `row` on, held the sequence's tokens from `position` to `sequence.evaluated`.
  virtual void note_step(const Sequence&, size_t /*position*/, int /*row*/) {}
  virtual void note_end(const Sequence&) {}
};

}  // namespace llamaloop
