#pragma once

#include "engine/kv.h"
#include "engine/prefix_match.h"
#include "engine/sequence.h"
#include "engine/snapshot_store.h"

namespace llamaloop {

enum class Reuse {
  kNone,    // the reference for tests
  kOwn,     // a request takes over the closest idle slot
  kShared,  // and shares cells with running ones, and restores from RAM and from the caller's store
};

// Decides which text stays in the KV cache and which slot a sequence runs in. A slot is running,
// idle (its text is kept for a later request) or empty. Idle slots give way whenever room is needed.
class PrefixCache {
 public:
  enum class Admission {
    kPlaced,
    kSoon,    // its prefix is about to exist; later requests may go ahead
    kNoRoom,  // later requests wait too, so that a long prompt is not starved
  };

  PrefixCache(const Model& model, const Vocabulary& vocabulary, Reuse reuse, size_t ram_bytes);

  // Gives `sequence` a slot that holds as much of its text as the cache has. Stored prefixes are
  // large and often wanted by several requests, so only one is asked for at a time.
  Admission admit(Sequence& sequence, bool may_ask_for_prefix);
  // How many of its pending tokens may go into one batch: a checkpoint must end a batch.
  size_t tokens_until_checkpoint(const Sequence& sequence) const;
  // Accounts for `decoded` tokens in the last batch, and drops those past `sequence.evaluated`.
  void note_step(Sequence& sequence, size_t decoded);
  // Leaves its text behind for reuse, unless its cells are in doubt.
  void release(Sequence& sequence, bool keep_text);
  // Evicts idle slots until `cells` are free, and says whether they are.
  bool make_room(size_t cells);
  // Takes the stable prefix that `sequence` asked its caller for.
  void adopt_stored_prefix(Sequence& sequence, std::shared_ptr<const State> state);

  size_t used_cells() const { return model_.pool_tokens - kv_.free_cells(); }
  size_t ram_bytes() const { return snapshots_.bytes(); }
  bool is_consistent() const;

 private:
  struct Slot {
    Sequence* runner = nullptr;
    std::string scope;
    Tokens tokens;  // exactly those in its cells
    uint64_t last_used = 0;
    bool is_idle() const { return !runner && !tokens.empty(); }
  };
  struct Source {
    PrefixMatch match;
    int slot = -1;
    Snapshot snapshot;  // when `slot` is -1
  };

  PrefixMatch usable_match(const Sequence& sequence, const Tokens& cached) const;
  Source best_resident(const Sequence& sequence) const;
  Source best_snapshot(const Sequence& sequence) const;
  bool prefix_is_coming(const Sequence& sequence, size_t reusable) const;
  bool fits(const Sequence& sequence, const Source& source) const;
  int claim_slot(const Source& source);
  int restore(const Source& source);
  void attach(Sequence& sequence, int slot, const PrefixMatch& match);
  void save_checkpoint(Sequence& sequence);
  void hand_over_stable_prefix(Sequence& sequence);
  void thin_idle_slots();
  int empty_slot(int spared);
  bool evict_oldest(int spared = -1);
  void clear(int slot);
  std::vector<int> running_slots() const;

  const Model& model_;
  const Vocabulary& vocabulary_;
  Reuse reuse_;
  bool can_rewind_;
  Kv kv_;
  SnapshotStore snapshots_;
  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
};

}  // namespace llamaloop
