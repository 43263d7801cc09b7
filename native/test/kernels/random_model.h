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

struct TypeMix {
  const char* name;
  ggml_type usual, finer;  // the finer type is for embeddings, and some value and down projections
};

constexpr TypeMix kTypeMixes[] = {{"q4_k_m", GGML_TYPE_Q4_K, GGML_TYPE_Q6_K},
                                  {"q8_0", GGML_TYPE_Q8_0, GGML_TYPE_Q8_0},
                                  {"q5_k_m", GGML_TYPE_Q5_K, GGML_TYPE_Q6_K},
                                  {"q4_0", GGML_TYPE_Q4_0, GGML_TYPE_Q4_0},
                                  {"q5_0", GGML_TYPE_Q5_0, GGML_TYPE_Q5_0}};

// Writes a GGUF file of the qwen2 architecture, with tied embeddings and no tokenizer.
void write_random_model(const std::string& path, const ModelShape& shape, TypeMix mix);

}  // namespace llamaloop::kernels
