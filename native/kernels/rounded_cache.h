// Attention multiplies 16-bit integers. Rounding the whole cache for each token would cost more than reading
// it, so a cell is rounded once, in place, just after it is written. llama.cpp still takes the cache for
// F16, and only copies its bytes: the engine never shifts a cache.
#pragma once

#include "instruction_set.h"

namespace llamaloop::kernels {

// For the attention at `index`. A cache becomes rounded with its first write, if its keys and values are
// written together, to tensors of their own.
CacheState claim_cache(ggml_cgraph* graph, int index);

// False for a write to a rounded cache that no attention follows, to round it.
bool is_safe_write(ggml_cgraph* graph, int index);

}  // namespace llamaloop::kernels
