#pragma once

#include <list>

#include "engine/batch.h"
#include "engine/cache/prefix_cache.h"
#include "engine/drafter.h"
#include "engine/scheduler.h"

namespace llamaloop {

// The ways of saving work. With all of them off, the engine is the reference that tests compare against.
struct Levers {
  Reuse reuse = Reuse::kShared;
  bool forced_tokens = true;
  bool drafts = true;
  size_t ram_bytes = 0;  // for blocks moved out of the KV cache
  DiskOptions disk{};
};

struct Load {
  size_t running = 0, waiting = 0, cached_tokens = 0, ram_bytes = 0;
};

// Continuous batching, one step at a time, on the caller's thread.
class Stepper {
 public:
  Stepper(const Model& model, const Vocabulary& vocabulary, const Levers& levers);

  void submit(Request request);
  // These ignore a request that has already finished.
  void cancel(RequestId id);
  void acknowledge(RequestId id, size_t tokens_read);
  void finish_all(Finish reason, const std::string& error = {});

  // Admits, plans, decodes and samples. Returns false if nothing can happen until the next command.
  bool step();
  std::vector<Update> take_updates();

  // Between steps, does a little of the cache's copying. Says whether there is more.
  bool tidy();
  // Before the end, hands the disk all that belongs there.
  void flush() { cache_.flush(); }

  Load load() const;
  bool is_consistent() const { return cache_.is_consistent(); }

 private:
  struct Share {
    Sequence* sequence;
    Grant grant;
    Drafter::Guess guess;
    int first_row = -1;  // in the batch, if this step reaches its last known token
  };

  Sequence* find(RequestId id);
  std::vector<Sequence*> waiting_in_fair_order();
  bool admit_waiting();
  bool keeps_fixed_batches() const;
  Demand demand_of(Share& share);
  std::vector<Share> plan();
  void decode(std::vector<Share>& shares);
  void advance(const Share& share);
  void append_forced_tokens(Sequence& sequence);

  const Model& model_;
  const Vocabulary& vocabulary_;
  Levers levers_;
  PrefixCache cache_;
  Drafter drafter_;
  StepCost cost_;
  Batch batch_{Model::kBatchTokens};
  std::list<Sequence> sequences_;  // in order of arrival; those with a slot are running
  std::list<Sequence> ended_;      // kept while another thread is still in their grammar
};

}  // namespace llamaloop
