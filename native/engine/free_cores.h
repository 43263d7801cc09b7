#pragma once

#include <optional>

#include "engine/types.h"

namespace llamaloop {

// How many threads to compute with. They spin while they wait for each other, so one that loses its core to
// another program, such as an agent's tool, holds up all the rest. Only Linux is watched.
class FreeCores {
 public:
  // Seconds since some fixed time, on the processors that this process may use.
  struct Usage {
    int processors;
    double by_all, by_us;
  };

  static std::optional<Usage> read_usage();

  explicit FreeCores(int most, std::optional<Usage> (*read)() = read_usage)
      : most_(most), threads_(most), read_(read) {}

  // Call these around each batch. Only the time within and between close batches counts, since what ran while
  // the model was idle may have ended.
  int begin_batch(Clock::time_point now);
  // Threads change only between batches, so the first after a pause, and those on few threads, are kept
  // short.
  bool wants_short_batch(Clock::time_point now) const;
  void end_batch(Clock::time_point now) { last_end_ = now; }

 private:
  int most_, threads_;
  std::optional<Usage> (*read_)();
  std::optional<Usage> opening_;
  Clock::time_point opened_, last_end_, judged_;
};

}  // namespace llamaloop
