#include "engine/cache/disk_tier.h"

#include <utility>

#include "engine/cache/block_file.h"

namespace llamaloop {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostUnwrittenBytes = 64 << 20;
constexpr size_t kMostDescribedFiles = 4096;
// A full disk is not copied to at every request.
constexpr auto kPauseAfterFailure = std::chrono::minutes(1);

}  // namespace

DiskTier::DiskTier(DiskOptions options)
    : Tier(options.cap_bytes),
      folder_(fs::u8path(options.folder)),
      on_failure_(std::move(options.on_failure)),
      writer_(&DiskTier::run, this) {}

DiskTier::~DiskTier() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

bool DiskTier::is_busy() {
  const std::lock_guard lock(mutex_);
  return unwritten_.bytes() > kMostUnwrittenBytes;
}

bool DiskTier::accepts_writes() {
  const std::lock_guard lock(mutex_);
  return Clock::now() >= paused_until_;
}

// A block leaves the queue after its file has appeared, so these look in that order.
bool DiskTier::has(const Block& block) {
  if (const std::lock_guard lock(mutex_); unwritten_.has(block)) return true;
  std::error_code error;
  return !unreadable_.count(block.name) && fs::exists(block_file::path_of(folder_, block), error);
}

std::vector<Block> DiskTier::siblings(const Block& block) {
  std::unique_lock lock(mutex_);
  std::vector<Block> blocks = unwritten_.siblings(block);
  lock.unlock();
  if (described_.size() > kMostDescribedFiles) described_.clear();
  std::error_code error;
  for (fs::directory_iterator at(block_file::path_of(folder_, block).parent_path(), error), end;
       at != end && !error; at.increment(error)) {
    if (at->path().extension() != ".block") continue;
    auto known = described_.find(at->path());
    if (known == described_.end()) {
      const std::optional<Block> found = block_file::describe(at->path(), block);
      std::error_code ignored;
      if (!found) {
        fs::remove(at->path(), ignored);
        continue;
      }
      known = described_.emplace(at->path(), *found).first;
    }
    if (!unreadable_.count(known->second.name)) blocks.push_back(known->second);
  }
  return blocks;
}

std::future<StatePtr> DiskTier::read(const Block& block) {
  if (const std::lock_guard lock(mutex_); unwritten_.has(block)) return unwritten_.read(block);
  return std::async(std::launch::async, block_file::read, block_file::path_of(folder_, block), block);
}

void DiskTier::touch(const Block& block, UseTime used) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back({block, used});
  changed_.notify_all();
}

void DiskTier::remove(const Block& block) {
  {
    const std::lock_guard lock(mutex_);
    unwritten_.remove(block);
  }
  std::error_code error;
  fs::remove(block_file::path_of(folder_, block), error);
  if (error) unreadable_.insert(block.name);
}

bool DiskTier::write(const Block& block, StatePtr state, UseTime used) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return unwritten_.bytes() <= kMostUnwrittenBytes; });
  unwritten_.write(block, std::move(state), used);
  jobs_.push_back({block, used});
  changed_.notify_all();
  return true;
}

void DiskTier::run() {
  block_file::remove_older_formats(folder_);
  uint64_t untrimmed_bytes = 0;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, [&] { return closing_ || !jobs_.empty(); }), !jobs_.empty()) {
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    const StatePtr state = unwritten_.find(job.block);
    const bool is_last = jobs_.empty();
    lock.unlock();

    const fs::path path = block_file::path_of(folder_, job.block);
    std::error_code gone;
    if (state) store(job.block, *state);
    if (state || fs::last_write_time(path, gone) < job.block.rank(job.used))
      fs::last_write_time(path, job.block.rank(job.used), gone);
    untrimmed_bytes += state ? state->size : 0;
    if (untrimmed_bytes > (is_last ? 0 : cap_bytes / 8)) {
      block_file::trim_folder(folder_, cap_bytes);
      untrimmed_bytes = 0;
    }

    lock.lock();
    if (state) unwritten_.remove(job.block);
    changed_.notify_all();
  }
}

void DiskTier::store(const Block& block, const State& state) try {
  block_file::write(folder_, block, state);
  has_failed_ = false;
} catch (const std::system_error& error) {
  if (!std::exchange(has_failed_, true) && on_failure_) on_failure_(error.code().message());
  const std::lock_guard lock(mutex_);
  paused_until_ = Clock::now() + kPauseAfterFailure;
}

}  // namespace llamaloop
