#pragma once

namespace llamaloop::kernels {

// llama.cpp zeroes its whole KV cache at load, and takes no allocator for it. After this call, ggml's
// large CPU buffers are zeroed by mapping fresh pages, so they take memory only where they are written.
void map_cpu_buffers_lazily();

}  // namespace llamaloop::kernels
