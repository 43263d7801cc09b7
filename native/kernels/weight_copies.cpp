#include "weight_copies.h"

#include <cstring>
#include <new>

#include "ggml-backend-impl.h"
#include "support.h"

namespace llamaloop::kernels {
namespace {

// The same rows in `memory`, each followed by zeroes up to a whole number of vectors.
ggml_tensor padded(const ggml_tensor* source, std::vector<char>& memory) {
  ggml_tensor tensor = *source;
  tensor.ne[0] = GGML_PAD(source->ne[0], kFloatColumns);
  tensor.nb[1] = ggml_row_size(tensor.type, tensor.ne[0]);
  for (int axis = 2; axis < GGML_MAX_DIMS; ++axis)
    tensor.nb[axis] = tensor.nb[axis - 1] * tensor.ne[axis - 1];
  memory.assign(tensor.nb[1] * ggml_nrows(source), 0);
  for (int64_t row = 0; row < ggml_nrows(source); ++row)
    std::memcpy(&memory[row * tensor.nb[1]], static_cast<const char*>(source->data) + row * source->nb[1],
                source->nb[1]);
  tensor.data = memory.data();
  return tensor;
}

}  // namespace

ggml_tensor* WeightCopies::copy_of(const ggml_tensor* weights) {
  if (const auto found = copies_.find(weights->data); found != copies_.end()) return &found->second.tensor;
  std::vector<char> rows;
  ggml_tensor tensor = ggml_is_quantized(weights->type) ? *weights : padded(weights, rows);
  const void* bytes = tensor.data;
  tensor.data = tensor.buffer = nullptr;
  Copy copy{tensor,
            {ggml_backend_buft_alloc_buffer(packed_, ggml_backend_buft_get_alloc_size(packed_, &tensor)),
             ggml_backend_buffer_free}};
  if (!copy.buffer) throw std::bad_alloc();
  ggml_backend_tensor_alloc(copy.buffer.get(), &copy.tensor, ggml_backend_buffer_get_base(copy.buffer.get()));
  ggml_backend_tensor_set(&copy.tensor, bytes, 0, ggml_nbytes(&tensor));
  return &copies_.emplace(weights->data, std::move(copy)).first->second.tensor;
}

void WeightCopies::multiply(ggml_tensor* node, const InstructionSet& set, Workspace& workspace) {
  const ggml_tensor* weights = node->src[0];
  const bool is_quantized = ggml_is_quantized(weights->type);
  if (is_quantized ? weights->buffer->buft == packed_ : weights->ne[0] % kFloatColumns == 0)
    return set.multiply(node, workspace);
  ggml_tensor product = *node, inputs = is_quantized ? *node->src[1] : padded(node->src[1], inputs_);
  product.src[0] = copy_of(weights);
  product.src[1] = &inputs;
  set.multiply(&product, workspace);
}

}  // namespace llamaloop::kernels
