#include "engine/cpu_turn.h"

#include <condition_variable>
#include <mutex>

namespace llamaloop {
namespace {

struct Line {
  std::mutex mutex;
  std::condition_variable advanced;
  uint64_t issued = 0, served = 0;
};

// Never destroyed: a worker's engine may still be running when the process exits.
Line& line() {
  static Line* const shared = new Line;
  return *shared;
}

}  // namespace

void CpuTurn::wait() {
  std::unique_lock lock(line().mutex);
  const uint64_t ticket = line().issued++;
  line().advanced.wait(lock, [&] { return line().served == ticket; });
  began_ = Clock::now();
}

void CpuTurn::end() {
  const std::lock_guard lock(line().mutex);
  line().served++;
  line().advanced.notify_all();
}

void CpuTurn::give_way_after(double milliseconds) {
  if (milliseconds_since(began_) < milliseconds) return;
  end();
  wait();
}

}  // namespace llamaloop
