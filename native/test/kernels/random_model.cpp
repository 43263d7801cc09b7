#include "random_model.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <stdexcept>

#include "block_layout.h"
#include "ggml-cpp.h"

namespace llamaloop::kernels {
namespace {

float typical_factor(ggml_type type) {
  switch (type) {
    case GGML_TYPE_Q4_0:
    case GGML_TYPE_Q4_1: return 4e-3f;
    case GGML_TYPE_Q5_0:
    case GGML_TYPE_Q5_1:
    case GGML_TYPE_Q2_K: return 2e-3f;
    case GGML_TYPE_Q8_0:
    case GGML_TYPE_IQ4_NL:
    case GGML_TYPE_Q3_K: return 3e-4f;
    case GGML_TYPE_Q4_K: return 1e-4f;
    case GGML_TYPE_Q5_K: return 5e-5f;
    default: return 2e-5f;
  }
}

// llama.cpp's rule for the layers whose value and down projections get six bits in Q4_K_M.
bool gets_more_bits(int layer, int layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

void describe(gguf_context* file, const ModelShape& shape) {
  gguf_set_val_str(file, "general.architecture", "qwen2");
  gguf_set_val_str(file, "tokenizer.ggml.model", "none");
  gguf_set_val_u32(file, "qwen2.vocab_size", shape.vocabulary);
  gguf_set_val_u32(file, "qwen2.context_length", 32768);
  gguf_set_val_u32(file, "qwen2.block_count", shape.layers);
  gguf_set_val_u32(file, "qwen2.embedding_length", shape.width);
  gguf_set_val_u32(file, "qwen2.feed_forward_length", shape.feed_forward);
  gguf_set_val_u32(file, "qwen2.attention.head_count", shape.heads);
  gguf_set_val_u32(file, "qwen2.attention.head_count_kv", shape.key_heads);
  gguf_set_val_f32(file, "qwen2.attention.layer_norm_rms_epsilon", 1e-6f);
}

}  // namespace

std::vector<uint8_t> random_blocks(ggml_type type, int64_t weights, std::mt19937_64& random) {
  const BlockLayout& layout = *layout_of(type);
  std::vector<uint8_t> bytes(ggml_row_size(type, weights));
  for (size_t i = 0; i < bytes.size(); i += sizeof(uint64_t)) {
    const uint64_t bits = random();
    std::memcpy(&bytes[i], &bits, std::min(sizeof bits, bytes.size() - i));
  }
  std::uniform_real_distribution<float> spread(0.5f, 1.5f);
  for (size_t block = 0; block < bytes.size(); block += ggml_type_size(type)) {
    const float factor = typical_factor(type) * spread(random) * (random() % 2 ? 1 : -1);
    const ggml_fp16_t factors[] = {ggml_fp32_to_fp16(factor), ggml_fp32_to_fp16(factor * 8 * spread(random))};
    std::memcpy(&bytes[block + layout.factors_at], factors, layout.factor_bytes * layout.factors);
    if (type == GGML_TYPE_MXFP4) bytes[block] = 118 + random() % 4;
  }
  return bytes;
}

void write_random_model(const std::string& path, const ModelShape& shape, TypeMix mix) {
  const gguf_context_ptr file(gguf_init_empty());
  describe(file.get(), shape);

  const ggml_context_ptr context(
      ggml_init({ggml_tensor_overhead() * 16 * (shape.layers + 1), nullptr, true}));
  std::mt19937_64 random;
  std::deque<std::vector<uint8_t>> matrices;
  std::vector<float> ones(shape.width, 1), zeros(shape.width, 0);
  const auto add = [&](const std::string& name, ggml_tensor* tensor, void* data) {
    tensor->data = data;
    gguf_add_tensor(file.get(), ggml_set_name(tensor, name.c_str()));
  };
  const auto add_vector = [&](const std::string& name, int size, std::vector<float>& values) {
    add(name, ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, size), values.data());
  };
  const auto add_matrix = [&](const std::string& name, int columns, int rows, bool more_bits = false) {
    const ggml_type type = more_bits ? mix.finer : mix.usual;
    matrices.push_back(random_blocks(type, int64_t{columns} * rows, random));
    add(name + ".weight", ggml_new_tensor_2d(context.get(), type, columns, rows), matrices.back().data());
  };

  const int key_width = shape.width / shape.heads * shape.key_heads;
  add_matrix("token_embd", shape.width, shape.vocabulary, true);
  add_vector("output_norm.weight", shape.width, ones);
  for (int layer = 0; layer < shape.layers; ++layer) {
    const std::string block = "blk." + std::to_string(layer) + ".";
    const bool more_bits = gets_more_bits(layer, shape.layers);
    add_vector(block + "attn_norm.weight", shape.width, ones);
    add_matrix(block + "attn_q", shape.width, shape.width);
    add_matrix(block + "attn_k", shape.width, key_width);
    add_matrix(block + "attn_v", shape.width, key_width, more_bits);
    add_vector(block + "attn_q.bias", shape.width, zeros);
    add_vector(block + "attn_k.bias", key_width, zeros);
    add_vector(block + "attn_v.bias", key_width, zeros);
    add_matrix(block + "attn_output", shape.width, shape.width);
    add_vector(block + "ffn_norm.weight", shape.width, ones);
    add_matrix(block + "ffn_gate", shape.width, shape.feed_forward);
    add_matrix(block + "ffn_up", shape.width, shape.feed_forward);
    add_matrix(block + "ffn_down", shape.feed_forward, shape.width, more_bits);
  }
  if (!gguf_write_to_file(file.get(), path.c_str(), false)) throw std::runtime_error("cannot write " + path);
}

}  // namespace llamaloop::kernels
