#pragma once

#include <cstdint>
#include <string>

namespace llamaloop {

enum class ModelKind { kText, kEmbedding, kRerank };

// What a model needs, read from its GGUF header.
struct Footprint {
  uint64_t bytes_with(int tokens) const { return weight_bytes + cache_bytes_per_token * tokens; }

  ModelKind kind = ModelKind::kText;
  uint64_t parameters = 0;
  uint32_t file_type = 0;
  uint64_t weight_bytes = 0;
  uint64_t cache_bytes_per_token = 0;  // an upper bound for sliding-window models
  int layers = 0;
  int trained_context = 0;
  uint64_t vocabulary_hash = 0;  // of its ordinary tokens: a family's sizes differ in padding and markers
  bool has_prediction_head = false;
  bool pools_last_token = false;
};

// Throws, naming the cause, when the file is missing, cut short or not GGUF.
Footprint read_footprint(const std::string& path);

struct Fit {
  int context;
  int gpu_layers;
};

// `context` is the user's choice, or 0 to choose one that leaves the machine room.
Fit fit_model(const Footprint& model, int context, uint64_t host_bytes, uint64_t gpu_bytes);

}  // namespace llamaloop
