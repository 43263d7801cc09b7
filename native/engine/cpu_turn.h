#pragma once

#include "engine/types.h"

namespace llamaloop {

// Each model's threads fill the machine and spin while they wait for each other, so two models
// computing at once would both crawl. They take turns, first come, first served.
class CpuTurn {
 public:
  CpuTurn() { wait(); }
  CpuTurn(const CpuTurn&) = delete;
  ~CpuTurn() { end(); }

  // Goes to the end of the line if this turn has lasted so long.
  void give_way_after(double milliseconds);

 private:
  void wait();
  void end();

  Clock::time_point began_;
};

}  // namespace llamaloop
