#include "engine/free_cores.h"

#include <gtest/gtest.h>

namespace llamaloop {
namespace {

using namespace std::chrono_literals;

FreeCores::Usage usage;

class BusyMachine : public testing::Test {
 protected:
  BusyMachine() { usage = {4, 0, 0}; }

  // Runs batches of 20 ms beside that many busy processors, and returns the last one's threads.
  int compute(int batches, double others) {
    int threads = 0;
    for (int i = 0; i < batches; i++) {
      threads = cores.begin_batch(now);
      const double ours = std::min<double>(threads, usage.processors - others) * 0.02;
      usage.by_us += ours, usage.by_all += ours + others * 0.02;
      cores.end_batch(now += 20ms);
    }
    return threads;
  }

  Clock::time_point now = Clock::now();
  FreeCores cores{3, [] { return std::optional(usage); }};
};

TEST_F(BusyMachine, GetsTheCoresThatOthersLeaveUntilTheyEnd) {
  EXPECT_EQ(compute(25, 0.3), 3);
  EXPECT_EQ(compute(25, 1), 3);
  EXPECT_EQ(compute(25, 1.8), 2);
  EXPECT_EQ(compute(25, 3.7), 1);
  EXPECT_EQ(compute(25, 0), 3);
}

TEST_F(BusyMachine, IgnoresWhatRanWhileTheModelWasIdle) {
  compute(25, 0);
  now += 1s, usage.by_all += 4;
  EXPECT_EQ(compute(1, 0), 3);
  EXPECT_EQ(compute(25, 3), 1);
  now += 5s;
  EXPECT_EQ(compute(1, 0), 3);
}

}  // namespace
}  // namespace llamaloop
