// Which operations the kernels take. The rest is left to ggml. No answer depends on a batch's size, or a
// token's logits would.
#pragma once

#include "ggml.h"

namespace llamaloop::kernels {

// Float products read rows in steps of this many.
constexpr int kFloatColumns = 16;

// Given that its weights lie in the packed buffer.
bool is_packed_product(const ggml_tensor* node);
// With an F32, F16 or BF16 matrix, wherever it lies.
bool is_float_product(const ggml_tensor* node);
bool is_plain_attention(const ggml_tensor* node);
// One of those in layers/.
bool is_known_layer(const ggml_tensor* node);

}  // namespace llamaloop::kernels
