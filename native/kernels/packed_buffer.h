#pragma once

#include "ggml-backend-impl.h"
#include "instruction_set.h"

namespace llamaloop::kernels {

// Whether a packed buffer stores this tensor in panels. It stores any other as it is.
bool is_packable(const ggml_tensor* tensor);

// Buffers that pack on writing and unpack on reading. Reading is what lets ggml's scheduler copy a weight
// to the CPU back end, should a graph use it for anything but a plain product.
ggml_backend_buffer_type packed_buffer_type(ggml_backend_dev_t device, const InstructionSet& set);

}  // namespace llamaloop::kernels
