#pragma once

#include <list>
#include <string>

#include "engine/types.h"

namespace llamaloop {

struct Snapshot {
  std::string scope;
  Tokens tokens;
  std::shared_ptr<const State> state;
};

// Sequences that were moved out of the KV cache into RAM. Past the cap, the least recently used go.
class SnapshotStore {
 public:
  // Where a restored sequence can be cut back, a snapshot makes those of its prefixes needless.
  SnapshotStore(size_t cap_bytes, bool can_rewind) : cap_bytes_(cap_bytes), can_rewind_(can_rewind) {}

  const std::list<Snapshot>& all() const { return snapshots_; }
  size_t bytes() const { return bytes_; }
  bool covers(const std::string& scope, const Tokens& tokens) const;

  void add(Snapshot snapshot);
  void mark_used(const State* state);
  void remove(const State* state);

 private:
  bool serves(const Snapshot& snapshot, const std::string& scope, const Tokens& tokens) const;
  template <class Predicate>
  void remove_if(Predicate is_unwanted);

  size_t cap_bytes_;
  bool can_rewind_;
  size_t bytes_ = 0;
  std::list<Snapshot> snapshots_;  // most recently used first
};

}  // namespace llamaloop
