#pragma once

#include <list>

#include "engine/batch.h"
#include "engine/cache/prefix_cache.h"
#include "engine/draft/drafting.h"

namespace llamaloop {

// The ways of saving work. With all of them off, the engine is the reference that tests compare against.
struct Levers {
  Reuse reuse = Reuse::kShared;
  bool forced_tokens = true;
  bool drafts = true;
  size_t ram_bytes = 0;  // for blocks moved out of the KV cache
  DiskOptions disk{};
  bool times_drafts = true;  // otherwise drafts are bought at assumed prices, which makes them repeat
};

struct Load {
  size_t running = 0, waiting = 0, cached_tokens = 0, ram_bytes = 0;
};

// Continuous batching, one step at a time, on the caller's thread.
class Stepper {
 public:
  Stepper(const Model& model, const Vocabulary& vocabulary, const Levers& levers,
          Projector* projector = nullptr);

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
    size_t known;
    bool samples;  // this step reaches its last known token
    std::optional<Draft> draft{};
    size_t runs = 0, drafted = 0;  // how much of the draft is in the batch
    int first_row = 0;
  };

  Sequence* find(RequestId id);
  std::vector<Sequence*> waiting_in_fair_order();
  bool admit_waiting();
  bool keeps_fixed_batches() const;
  bool can_run(const Sequence& sequence) const;
  void choose_adapters();
  bool evaluate_images();
  size_t prefill_budget() const;
  std::vector<Share> plan();
  void add_drafts(std::vector<Share>& shares);
  void decode(std::vector<Share>& shares);
  size_t advance(const Share& share);
  size_t verify(const Share& share);
  Draft::Forced forced_tokens_of(const Sequence& sequence) const;
  void append_forced_tokens(Sequence& sequence);

  const Model& model_;
  const Vocabulary& vocabulary_;
  Levers levers_;
  Projector* projector_;
  AdapterScales adapters_;  // a batch holds only sequences that use these
  Clock::time_point adapters_since_;
  PrefixCache cache_;
  StepCost cost_;
  Drafting drafting_;
  Batch batch_{Model::kBatchTokens};
  std::list<Sequence> sequences_;  // in order of arrival; those with a slot are running
  std::list<Sequence> ended_;      // kept while another thread is still at work for them
};

}  // namespace llamaloop
