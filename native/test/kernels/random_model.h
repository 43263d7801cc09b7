// Valid random weights, for tests and benchmarks that have no trained model.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "ggml.h"

namespace llamaloop::kernels {

// Blocks of a packable type in which every integer field is random. Weights come to about 0.02 in size.
std::vector<uint8_t> random_blocks(ggml_type type, int64_t weights, std::mt19937_64& random);

struct ModelShape {
  int layers, width, feed_forward, heads, key_heads, vocabulary;
};

enum class TypeMix { kQ4_K_M, kQ8_0 };

// Writes a GGUF file of the qwen2 architecture, with tied embeddings and no tokenizer.
void write_random_model(const std::string& path, const ModelShape& shape, TypeMix mix);

}  // namespace llamaloop::kernels
