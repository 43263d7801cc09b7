#include "engine/free_cores.h"

#include <algorithm>
#include <cmath>

#ifdef __linux__
#include <sched.h>
#include <unistd.h>

#include <cstdio>
#include <ctime>
#include <fstream>
#include <string>
#endif

namespace llamaloop {
namespace {

using namespace std::chrono_literals;

constexpr auto kWindow = 200ms;  // the system counts in ticks of 10 ms
constexpr auto kLongestPause = 50ms;
constexpr auto kLastingVerdict = 3s;

}  // namespace

std::optional<FreeCores::Usage> FreeCores::read_usage() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::nullopt;
  Usage usage{0, 0, double(std::clock()) / CLOCKS_PER_SEC};
  std::ifstream stat("/proc/stat");
  std::string line;
  std::getline(stat, line);  // the sum of the rest
  // Programs of low priority are left out: they give way by themselves.
  for (double user, system; std::getline(stat, line);) {
    int processor;
    if (std::sscanf(line.c_str(), "cpu%d %lf %*f %lf", &processor, &user, &system) != 3) break;
    if (processor >= CPU_SETSIZE || !CPU_ISSET(processor, &allowed)) continue;
    usage.processors++;
    usage.by_all += (user + system) / sysconf(_SC_CLK_TCK);
  }
  if (usage.processors > 0) return usage;
#endif
  return std::nullopt;
}

bool FreeCores::wants_short_batch(Clock::time_point now) const {
  return threads_ < most_ || (most_ > 1 && (now - last_end_ > kLongestPause || judged_ < opened_));
}

int FreeCores::begin_batch(Clock::time_point now) {
  const bool has_paused = now - last_end_ > kLongestPause;
  if (most_ == 1 || (!has_paused && now - opened_ < kWindow)) return threads_;
  const std::optional<Usage> usage = read_();
  if (!has_paused && usage && opening_) {
    const double by_others = usage->by_all - opening_->by_all - (usage->by_us - opening_->by_us);
    const int taken =
        static_cast<int>(std::lround(by_others / std::chrono::duration<double>(now - opened_).count()));
    threads_ = taken <= 0 ? most_ : std::clamp(usage->processors - taken, 1, most_);
    judged_ = now;
  }
  if (now - judged_ > kLastingVerdict) threads_ = most_;
  opening_ = usage;
  opened_ = now;
  return threads_;
}

}  // namespace llamaloop
