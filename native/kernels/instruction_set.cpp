#include "instruction_set.h"

#include <new>
#include <vector>

#ifdef LLAMALOOP_X86_KERNELS
#include <cpuid.h>
#endif

namespace llamaloop::kernels {
namespace {

constexpr std::align_val_t kCacheLine{64};

std::vector<const InstructionSet*> detect() {
  std::vector<const InstructionSet*> sets;
#ifdef LLAMALOOP_X86_KERNELS
  // The builtin also checks that the system saves the registers, but compilers differ in the names they know.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni")) {
      sets.push_back(&kAvx512Vnni);
    }
    if (avx_vnni) sets.push_back(&kAvxVnni);
    sets.push_back(&kAvx2);
  }
#endif
  sets.push_back(nullptr);
  return sets;
}

}  // namespace

const InstructionSet* const* native_instruction_sets() {
  static const std::vector<const InstructionSet*> sets = detect();
  return sets.data();
}

Workspace::Workspace() : threads(GGML_DEFAULT_N_THREADS), memory_(nullptr), capacity_(0) {}

Workspace::~Workspace() { operator delete(memory_, kCacheLine); }

char* Workspace::reserve(size_t bytes) {
  if (bytes > capacity_) {
    // Attention asks for a little more as the cache fills; the slack saves an allocation each time.
    const size_t capacity = bytes + bytes / 4;
    char* memory = static_cast<char*>(operator new(capacity, kCacheLine));
    operator delete(memory_, kCacheLine);
    memory_ = memory;
    capacity_ = capacity;
  }
  return memory_;
}

}  // namespace llamaloop::kernels
