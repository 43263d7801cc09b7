#include "engine/cache/eviction.h"

#include <algorithm>

namespace llamaloop {
namespace {

constexpr size_t kShortestSavedPrefix = 128;
// This many idle cells are always tolerated.
constexpr size_t kMostIdleCells = 2048;
// Evaluating this many tokens beside a cell costs about as much as moving it out and back. Our kernels
// pass over the cells that a token does not see, which leaves only their masks to pay for.
constexpr size_t kPatienceTokens = 1024, kPatienceWithKernels = 32768;

size_t stable_length(const Sequence& sequence) {
  return sequence.stable_length >= kShortestSavedPrefix ? sequence.stable_length : 0;
}

}  // namespace

Eviction::Eviction(Pool& pool, uint64_t ram_bytes, const DiskOptions& disk)
    : pool_(pool), ram_(ram_bytes), keeps_conversations_(disk.keeps_conversations) {
  if (ram_bytes > 0) tiers_.push_back(&ram_);
  if (disk.cap_bytes > 0) tiers_.push_back(&disk_.emplace(disk));
}

bool Eviction::make_room(size_t cells, int spared) {
  const Kv& kv = pool_.kv();
  if (kv.free_cells() >= cells) return true;
  for (const int slot : pool_.idle()) {
    while (slot != spared && kv.length(slot) > 0 && kv.free_cells() < cells) {
      const size_t last = block_start(kv.length(slot) - 1);
      // Another slot that has its last block has all the others too.
      move_out(slot, pool_.memory().has_cells() && kv.own_cells(slot, last) > 0 ? last : 0);
    }
  }
  return kv.free_cells() >= cells;
}

int Eviction::make_slot(int spared) {
  if (const int empty = pool_.first_empty(); empty >= 0) return empty;
  std::vector<int> idle = pool_.idle();
  idle.erase(std::remove(idle.begin(), idle.end(), spared), idle.end());
  if (idle.empty()) return -1;
  // The oldest goes, unless RAM could never hold it. If that is so for all, the smallest goes.
  auto victim =
      std::find_if(idle.begin(), idle.end(), [&](int slot) { return own_bytes(slot) <= ram_.cap_bytes; });
  if (victim == idle.end()) {
    victim = std::min_element(idle.begin(), idle.end(), [&](int a, int b) {
      return pool_.kv().own_cells(a) < pool_.kv().own_cells(b);
    });
  }
  move_out(*victim, 0);
  return *victim;
}

void Eviction::thin(size_t coming) {
  if (ram_.cap_bytes == 0 || pool_.used_cells() <= kMostIdleCells) return;
  const size_t running = pool_.kv().cells_of(pool_.running());
  const size_t patience = pool_.skips_unseen_cells ? kPatienceWithKernels : kPatienceTokens;
  for (const int slot : pool_.idle()) {
    if (pool_.used_cells() <= running + kMostIdleCells) return;
    if (pool_.decoded - pool_[slot].idle_since + coming >= patience && ram_has_room(slot)) move_out(slot, 0);
  }
}

void Eviction::move_out(int slot, size_t length) {
  length = cut_point(pool_[slot].tokens, length);
  finish_saving(slot);
  if (is_worth_saving(slot, 0)) copy_to_ram(slot, length);
  pool_.cut(slot, length);
}

void Eviction::take_over(int slot, size_t length) {
  // A slot that is only cut a little is written to disk after its next request.
  if (is_worth_saving(slot, length)) return move_out(slot, length);
  pool_.cut(slot, length);
}

// A whole block is saved for even a few tokens, because stored blocks may follow it.
bool Eviction::is_worth_saving(int slot, size_t from) const {
  const size_t size = pool_.kv().length(slot), own = pool_.kv().own_cells(slot, from);
  return own >= kWorthwhileTokens || block_start(size) > size - own;
}

uint64_t Eviction::own_bytes(int slot) const {
  const Kv& kv = pool_.kv();
  const size_t length = kv.length(slot);
  return pool_.memory().saved_bytes(slot, length - block_start(length - kv.own_cells(slot)));
}

bool Eviction::ram_has_room(int slot) const { return ram_.bytes() + own_bytes(slot) <= ram_.cap_bytes; }

void Eviction::copy_to_ram(int index, size_t length) {
  if (ram_.cap_bytes == 0) return;
  const Slot& slot = pool_[index];
  const Kv& kv = pool_.kv();
  const size_t size = slot.tokens.size();
  const Chain chain(slot.key, slot.tokens);
  for (size_t begin = block_start(length); begin < size; begin += kBlockTokens) {
    const size_t end = std::min(begin + kBlockTokens, size);
    if (kv.own_cells(index, begin, end) > 0) keep_cells(ram_, index, chain, end);
  }
  keep_checkpoints(ram_, index, chain);
}

bool Eviction::keep_cells(Tier& tier, int slot, const Chain& chain, size_t end) {
  Memory& memory = pool_.memory();
  return memory.has_cells() && tier.keep(chain.block(Block::Kind::kCells, end), pool_[slot].last_used,
                                         [&] { return memory.save_cells(slot, block_start(end - 1), end); });
}

// The one for the next turn, and the one for the last turn over again, which is the first to go.
void Eviction::keep_checkpoints(Tier& tier, int index, const Chain& chain) {
  const Slot& slot = pool_[index];
  const size_t size = slot.tokens.size();
  if (slot.newest.state) {
    tier.keep(chain.block(Block::Kind::kCheckpoint, slot.newest.length),
              slot.last_used - std::chrono::milliseconds(1), [&] { return slot.newest.state; });
  }
  if (slot.is_whole && pool_.memory().needs_checkpoints()) {
    tier.keep(chain.block(Block::Kind::kCheckpoint, size), slot.last_used,
              [&] { return pool_.memory().save_checkpoint(index, size); });
  }
}

void Eviction::add_checkpoint(int index, size_t length) {
  Slot& slot = pool_[index];
  const Block block = Chain(slot.key, slot.tokens).block(Block::Kind::kCheckpoint, length);
  slot.newest = {};  // first, so that the two are not in memory together
  StatePtr state = ram_.find(block);
  if (!state) state = pool_.memory().save_checkpoint(index, length);
  if (!state) return;
  slot.newest = {length, state};
  for (Tier* tier : tiers_) {
    if (tier == &ram_ || keeps_conversations_ || length <= stable_length(*slot.runner))
      tier->keep(block, UseTime::clock::now(), [&] { return state; });
  }
}

void Eviction::note_release(int index, const Sequence& sequence) {
  Slot& slot = pool_[index];
  const size_t size = slot.tokens.size();
  slot.last_used = UseTime::clock::now();
  slot.idle_since = pool_.decoded;
  if (size == 0) return;

  // New conversations start from these, however long ago they were taken.
  const Chain chain(slot.key, slot.tokens);
  for (const size_t length : sequence.checkpoints) {
    if (length > std::min(sequence.stable_length, size) || !pool_.memory().needs_checkpoints()) break;
    for (Tier* tier : tiers_) tier->touch(chain.block(Block::Kind::kCheckpoint, length), slot.last_used);
  }

  if (!disk_) return;
  const size_t wanted = keeps_conversations_ && size >= kWorthwhileTokens ? size : stable_length(sequence);
  slot.durable = std::max(slot.durable, std::min(wanted, size));
  slot.saved = 0;
  // What is past the cap would be written and deleted again at every request.
  while (slot.durable > 0 && pool_.memory().saved_bytes(index, slot.durable) > disk_->cap_bytes)
    slot.durable = std::min(block_start(slot.durable - 1), block_start(slot.durable / 8 * 7));
}

// Blocks that are there already only have their use noted.
void Eviction::save_next_block(int index) {
  Slot& slot = pool_[index];
  const Chain chain(slot.key, slot.tokens);
  for (bool has_copied = false; !has_copied && slot.saved < slot.durable;) {
    slot.saved = std::min(slot.saved + kBlockTokens, slot.durable);
    has_copied = keep_cells(*disk_, index, chain, slot.saved);
  }
  if (keeps_conversations_ && slot.saved == slot.tokens.size()) keep_checkpoints(*disk_, index, chain);
}

bool Eviction::tidy(bool is_quiet) {
  const std::vector<int> idle = pool_.idle();
  const auto unsaved = std::find_if(idle.begin(), idle.end(),
                                    [&](int slot) { return pool_[slot].saved < pool_[slot].durable; });
  if (unsaved != idle.end()) {
    if (!disk_->is_busy()) {
      save_next_block(*unsaved);
    } else if (is_quiet) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }
  // The next request then finds a slot without waiting for a copy.
  if (is_quiet && idle.size() > 1 && pool_.first_empty() < 0 && ram_has_room(idle[0])) move_out(idle[0], 0);
  return false;
}

void Eviction::finish_saving(int slot) {
  while (pool_[slot].saved < pool_[slot].durable) save_next_block(slot);
}

void Eviction::flush() {
  for (const int slot : pool_.idle()) finish_saving(slot);
}

}  // namespace llamaloop
