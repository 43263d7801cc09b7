#include "machine.h"

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "instruction_set.h"

// Twelve independent copies of `code`, in which \r is the number of the accumulating register.
#define TWELVE_TIMES(code)                                                                             \
  asm volatile(".irp r,2,3,4,5,6,7,8,9,10,11,12,13\n" code "\n.endr" ::                                \
                   : "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", \
                     "xmm12", "xmm13", "xmm14")

namespace llamaloop::kernels {
namespace {

template <class Body>
double best_seconds(int threads, Body body) {
  double best = 1e9;
  for (int run = 0; run < 7; ++run) {
    const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    body(omp_get_thread_num());
    best = std::min(best, omp_get_wtime() - began);
  }
  return best;
}

}  // namespace

double int8_peak(int threads) {
  const InstructionSet* set = *native_instruction_sets();
  if (!set) throw std::runtime_error("this CPU has no kernels");
  constexpr long kRounds = 10'000'000;
  const double seconds = best_seconds(threads, [set](int) {
    for (long i = 0; set == &kAvx512Vnni && i < kRounds; ++i)
      TWELVE_TIMES("vpdpbusd %%zmm0, %%zmm1, %%zmm\\r");
    for (long i = 0; set == &kAvxVnni && i < kRounds; ++i)
      TWELVE_TIMES("%{vex%} vpdpbusd %%ymm0, %%ymm1, %%ymm\\r");
    for (long i = 0; set == &kAvx2 && i < kRounds; ++i) {
      TWELVE_TIMES("vpmaddubsw %%ymm0, %%ymm1, %%ymm14\n vpaddw %%ymm14, %%ymm\\r, %%ymm\\r");
    }
  });
  return 2.0 * (set == &kAvx512Vnni ? 64 : 32) * 12 * kRounds * threads / seconds / 1e9;
}

double memory_bandwidth(int threads) {
  constexpr size_t kBytes = 1 << 30, kLine = 64;
  const std::unique_ptr<char, void (*)(void*)> memory(static_cast<char*>(std::aligned_alloc(2 << 20, kBytes)),
                                                      std::free);
  if (!memory) throw std::bad_alloc();
  madvise(memory.get(), kBytes, MADV_HUGEPAGE);
  std::memset(memory.get(), 1, kBytes);
  double best = 0;
  // Some CPUs need several streams to fill their queues.
  for (size_t streams : {1, 2, 4}) {
    const size_t length = kBytes / threads / streams;
    const double seconds = best_seconds(threads, [&](int thread) {
      const volatile char* first = memory.get() + thread * streams * length;
      for (size_t offset = 0; offset < length; offset += kLine) {
        for (size_t stream = 0; stream < streams; ++stream) first[stream * length + offset];
      }
    });
    best = std::max(best, kBytes / seconds / 1e9);
  }
  return best;
}

}  // namespace llamaloop::kernels
