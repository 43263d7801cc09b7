#include "engine/snapshot_store.h"

#include <algorithm>

namespace llamaloop {

template <class Predicate>
void SnapshotStore::remove_if(Predicate is_unwanted) {
  snapshots_.remove_if([&](const Snapshot& snapshot) {
    if (!is_unwanted(snapshot)) return false;
    bytes_ -= snapshot.state->size;
    return true;
  });
}

bool SnapshotStore::serves(const Snapshot& snapshot, const std::string& scope, const Tokens& tokens) const {
  const size_t length = snapshot.tokens.size();
  return snapshot.scope == scope && (can_rewind_ ? length >= tokens.size() : length == tokens.size()) &&
         std::equal(tokens.begin(), tokens.end(), snapshot.tokens.begin());
}

bool SnapshotStore::covers(const std::string& scope, const Tokens& tokens) const {
  return std::any_of(snapshots_.begin(), snapshots_.end(),
                     [&](const Snapshot& snapshot) { return serves(snapshot, scope, tokens); });
}

void SnapshotStore::add(Snapshot snapshot) {
  if (!snapshot.state || snapshot.state->size > cap_bytes_) return;
  remove_if([&](const Snapshot& old) { return serves(snapshot, old.scope, old.tokens); });
  bytes_ += snapshot.state->size;
  snapshots_.push_front(std::move(snapshot));
  while (bytes_ > cap_bytes_) remove(snapshots_.back().state.get());
}

void SnapshotStore::mark_used(const State* state) {
  const auto found = std::find_if(snapshots_.begin(), snapshots_.end(),
                                  [&](const Snapshot& snapshot) { return snapshot.state.get() == state; });
  if (found != snapshots_.end()) snapshots_.splice(snapshots_.begin(), snapshots_, found);
}

void SnapshotStore::remove(const State* state) {
  remove_if([&](const Snapshot& snapshot) { return snapshot.state.get() == state; });
}

}  // namespace llamaloop
