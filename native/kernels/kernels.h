// A ggml back end for CPU weight products and attention. See docs/kernels.md.
#pragma once

#include <string_view>

#include "llama.h"

namespace llamaloop::kernels {

// Registers the kernels with ggml for every model of the process. Call it after ggml's back ends are
// loaded and before the first model is; later calls do nothing.
//
// The kernels stay off on a CPU or build that has none. They also stay off when ggml sees a GPU, which
// cannot read packed weights, unless `gpus_unused` promises that every model loads with an empty
// `devices` list.
void install(bool gpus_unused = false);

// "avx512-vnni", "avx-vnni" or "avx2"; empty while the kernels are off.
std::string_view instruction_set();

// Whether they compute every product, which makes a token's logits the same in any batch.
bool are_exact();

// The device for a projector's loader; null while the kernels are off.
ggml_backend_dev_t projector_device();
// For projectors that the calling thread runs.
void set_projector_threads(int threads);

// Apply these last to the parameters of each model and context. They change nothing while the kernels
// are off.
void configure(llama_model_params& params);
void configure(llama_context_params& params);

}  // namespace llamaloop::kernels
