#pragma once

#include <optional>

#include "engine/cache/disk_tier.h"
#include "engine/cache/pool.h"

namespace llamaloop {

// Moves text out of the pool and into the tiers. A text that gives way loses only as much of its end
// as is needed, and that goes to RAM first.
class Eviction {
 public:
  Eviction(Pool& pool, uint64_t ram_bytes, const DiskOptions& disk);

  // Fastest first.
  const std::vector<Tier*>& tiers() const { return tiers_; }
  RamTier& ram() { return ram_; }
  size_t ram_bytes() const { return ram_.bytes(); }

  // Says whether `cells` are free. Idle slots other than `spared` give way.
  bool make_room(size_t cells, int spared = -1);
  // An empty slot, or -1.
  int make_slot(int spared = -1);
  // Cuts an idle slot to the start that another text shares with it.
  void take_over(int slot, size_t length);
  // Attention spans idle cells too, so they move out before `coming` tokens are evaluated, if that pays.
  void thin(size_t coming);

  // Takes a running slot's checkpoint.
  void add_checkpoint(int slot, size_t length);
  // Notes what of its text belongs on disk. It is copied later, by `tidy`.
  void note_release(int slot, const Sequence& sequence);
  // Does a little of what can wait, and says whether there is more.
  bool tidy(bool is_quiet);
  // Queues all that belongs on disk.
  void flush();

 private:
  void move_out(int slot, size_t length);
  bool is_worth_saving(int slot, size_t from) const;
  void copy_to_ram(int slot, size_t length);
  bool ram_has_room(int slot) const;
  uint64_t own_bytes(int slot) const;
  bool keep_cells(Tier& tier, int slot, const Chain& chain, size_t end);
  void keep_checkpoints(Tier& tier, int slot, const Chain& chain);
  void save_next_block(int slot);
  void finish_saving(int slot);

  Pool& pool_;
  RamTier ram_;
  std::optional<DiskTier> disk_;
  std::vector<Tier*> tiers_;
  const bool keeps_conversations_;
};

}  // namespace llamaloop
