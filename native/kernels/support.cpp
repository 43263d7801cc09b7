#include "support.h"

#include <cstring>

#include "packed_buffer.h"

namespace llamaloop::kernels {
namespace {

bool has_dense_rows(const ggml_tensor* tensor, ggml_type type) {
  return tensor && tensor->type == type && tensor->nb[0] == ggml_type_size(type);
}

bool has_whole_vectors(const ggml_tensor* tensor) {
  return has_dense_rows(tensor, GGML_TYPE_F32) && tensor->ne[0] % 16 == 0;
}

bool is_solid(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor);
}

}  // namespace

bool is_packed_product(const ggml_tensor* node) {
  const bool reads_one_or_each = node->src[1]->ne[1] == 1 || node->src[1]->ne[1] == node->ne[1];
  return is_packable(node->src[0]) && has_dense_rows(node->src[1], GGML_TYPE_F32) &&
         (node->op == GGML_OP_MUL_MAT_ID ? reads_one_or_each : ggml_is_matrix(node->src[0]));
}

bool is_float_product(const ggml_tensor* node) {
  const ggml_tensor *weights = node->src[0], *inputs = node->src[1];
  return node->op == GGML_OP_MUL_MAT &&
         (weights->type == GGML_TYPE_F32 || weights->type == GGML_TYPE_F16 ||
          weights->type == GGML_TYPE_BF16) &&
         ggml_is_matrix(weights) && ggml_is_contiguous(weights) && is_solid(inputs);
}

bool is_plain_attention(const ggml_tensor* node) {
  const ggml_tensor *queries = node->src[0], *keys = node->src[1], *values = node->src[2];
  const ggml_tensor *mask = node->src[3], *sinks = node->src[4];
  struct {
    float scale, alibi, soft_cap;
  } params;
  std::memcpy(&params, node->op_params, sizeof params);
  return has_dense_rows(queries, GGML_TYPE_F32) && has_dense_rows(keys, GGML_TYPE_F16) &&
         has_dense_rows(values, GGML_TYPE_F16) &&
         (!mask || (has_dense_rows(mask, GGML_TYPE_F16) && mask->ne[2] == 1)) &&
         (!sinks || has_dense_rows(sinks, GGML_TYPE_F32)) && keys->ne[0] % 16 == 0 &&
         values->ne[0] % 16 == 0 && keys->ne[2] == values->ne[2] && queries->ne[3] == 1 && params.alibi == 0;
}

bool is_known_layer(const ggml_tensor* node) {
  // llama.cpp asks whether each weight could be used from the packed buffer, which only products can read.
  for (const ggml_tensor* source : node->src) {
    if (source && source->buffer && !ggml_backend_buffer_is_host(source->buffer)) return false;
  }
  const ggml_tensor *first = node->src[0], *second = node->src[1];
  switch (node->op) {
    // Taking a cache's writes puts them in one graph with its attention.
    case GGML_OP_SET_ROWS:
      return node->type == GGML_TYPE_F16 && ggml_is_matrix(node) && has_whole_vectors(first) &&
             second->type == GGML_TYPE_I64 && ggml_is_contiguous(second);
    case GGML_OP_MUL:
      return has_whole_vectors(first) && has_whole_vectors(node) && second->type == GGML_TYPE_F32 &&
             second->ne[0] == 1 && ggml_nrows(second) == ggml_nrows(node);
    case GGML_OP_GLU:
      return ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU_OAI && has_whole_vectors(first) &&
             has_whole_vectors(second);
    case GGML_OP_CONCAT:
      return node->op_params[0] == 0 && node->ne[1] % kChannelBand == 0 && node->ne[3] == 1 &&
             is_solid(node) && has_dense_rows(first, GGML_TYPE_F32) && second->nb[1] == sizeof(float);
    case GGML_OP_SSM_CONV: return node->ne[0] % kChannelBand == 0 && is_solid(first) && is_solid(second);
    case GGML_OP_GATED_DELTA_NET: return node->src[2]->ne[0] % kChannelBand == 0 && node->src[3]->ne[0] == 1;
    default: return false;
  }
}

}  // namespace llamaloop::kernels
