#pragma once

#include <string>
#include <vector>

namespace llamaloop {

// What this process computes on. ggml's back ends are process-wide, so this is too.
struct Runtime {
  std::string cpu;                        // the CPU variant that ggml chose
  std::string kernels;                    // our kernels' instruction set; empty when they are off
  std::vector<std::string> gpus;          // usable devices
  std::vector<std::string> gpu_failures;  // why a built GPU back end is not usable
};

// Loads the back ends in `folder`. Only the first successful call in a process has an effect.
const Runtime& start_runtime(const std::string& folder, bool use_kernels, bool gpus_unused = false);

// Returns and forgets the first error that llama.cpp logged on this thread, which names the cause.
std::string take_logged_error();

}  // namespace llamaloop
