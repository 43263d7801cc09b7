#pragma once

#include "engine/cache/eviction.h"
#include "engine/cache/lookup.h"
#include "engine/cache/seen_texts.h"

namespace llamaloop {

enum class Reuse {
  kNone,    // the reference for tests
  kOwn,     // a request takes over the closest idle slot
  kShared,  // and shares cells with running ones, and restores from RAM and from disk
};

// Admits sequences: gives each a slot, filled with as much of its text as is cached anywhere.
class PrefixCache {
 public:
  enum class Admission {
    kPlaced,
    kSoon,    // its prefix is about to exist; later requests may go ahead
    kNoRoom,  // later requests wait too, so that a long prompt is not starved
  };

  PrefixCache(const Model& model, Reuse reuse, uint64_t ram_bytes, const DiskOptions& disk);

  // A sequence that is placed may still be restoring.
  Admission admit(Sequence& sequence);
  // Loads stored blocks for a moment. If one is unusable, the sequence loses its slot and is admitted anew.
  void restore(Sequence& sequence);
  Pool::Undo undo_limits(const Sequence& sequence, bool is_alone) const {
    return pool_.undo_limits(sequence.slot, is_alone);
  }
  // Before a batch that ends in this many drafted tokens.
  void expect_draft(const Sequence& sequence, size_t tokens) { pool_.expect_draft(sequence.slot, tokens); }
  // How many of its pending tokens may go into one batch. An image ends it, and so may a checkpoint.
  size_t tokens_for_one_batch(const Sequence& sequence) const;
  // Accounts for `decoded` tokens in the last batch, and drops those past `sequence.evaluated`. Where only
  // the whole step can be undone, `evaluated` goes back to its start.
  void note_step(Sequence& sequence, size_t decoded);
  // Leaves its text behind for reuse, unless its cells are in doubt.
  void release(Sequence& sequence, bool keep_text);

  bool make_room(size_t cells) { return eviction_.make_room(cells); }
  bool tidy(bool is_quiet) { return eviction_.tidy(is_quiet); }
  void flush() { eviction_.flush(); }

  size_t used_cells() const { return pool_.used_cells(); }
  size_t ram_bytes() const { return eviction_.ram_bytes(); }
  bool is_consistent() const { return pool_.is_consistent(); }

 private:
  struct Restoration {
    Route route;
    std::future<StatePtr> next;  // its first fetch, read while the one before was loaded
  };

  bool takes_checkpoints() const;
  bool prefix_is_coming(const Sequence& sequence, const Hash& key, size_t reusable);
  bool fits(const Sequence& sequence, const Route& route) const;
  void explain(Sequence& sequence, const Hash& key, const Route& route);
  int claim_slot(Route& route);
  bool load_next_block(int slot, Restoration& restoration);

  const Reuse reuse_;
  Pool pool_;
  Eviction eviction_;
  SeenTexts seen_;
  std::vector<Restoration> restorations_;  // by slot
};

}  // namespace llamaloop
