#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "engine/cache/ram_tier.h"

namespace llamaloop {

struct DiskOptions {
  std::string folder;
  uint64_t cap_bytes = 0;
  bool keeps_conversations = false;  // otherwise only prompts' stable starts are written
  // Called on the writer's thread with the reason, once for each run of failed writes.
  std::function<void(const std::string&)> on_failure;
};

// Blocks in files, which other processes may share. A thread of its own writes them; until then they
// are read from its queue. Every failure costs only time.
class DiskTier : public Tier {
 public:
  explicit DiskTier(DiskOptions options);
  // Writes what is queued.
  ~DiskTier() override;

  // Whether a write would have to wait for earlier ones.
  bool is_busy();

  bool has(const Block& block) override;
  std::vector<Block> siblings(const Block& block) override;
  std::future<StatePtr> read(const Block& block) override;
  void touch(const Block& block, UseTime used) override;
  void remove(const Block& block) override;

 private:
  // Writes the block if it is in `unwritten_`, and then dates its file.
  struct Job {
    Block block;
    UseTime used;
  };

  bool accepts_writes() override;
  bool write(const Block& block, StatePtr state, UseTime used) override;
  void run();
  void store(const Block& block, const State& state);

  const std::filesystem::path folder_;
  const std::function<void(const std::string&)> on_failure_;
  std::map<std::filesystem::path, Block> described_;  // so that a file's header is read once
  std::set<Hash> unreadable_;                         // damaged, and not ours to delete
  bool has_failed_ = false;                           // the writer's

  std::mutex mutex_;  // guards the four below
  RamTier unwritten_{UINT64_MAX};
  std::deque<Job> jobs_;
  Clock::time_point paused_until_;
  bool closing_ = false;
  std::condition_variable changed_;
  std::thread writer_;  // last, so that it starts with everything else in place
};

}  // namespace llamaloop
