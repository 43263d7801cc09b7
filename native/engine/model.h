#pragma once

#include <functional>
#include <map>
#include <string>

#include "engine/fit.h"
#include "engine/free_cores.h"
#include "engine/types.h"
#include "llama.h"

namespace llamaloop {

// A scale for each of the model's adapters; empty for none.
using AdapterScales = std::vector<float>;

struct ModelOptions {
  std::string path;
  int context = 0;  // one conversation's room; 0 fits it to the machine
  int pool = 0;     // the room that all conversations share; at least `context`
  int threads = 1;
  bool use_gpu = true;
  uint64_t host_bytes = 0;     // memory that the process may use
  bool describe_only = false;  // reads the header and the vocabulary, and makes no context
  std::string draft_path;      // a smaller model that guesses for this one
  bool use_head = false;       // otherwise its own prediction head does, if it has one
  std::vector<std::string> adapter_paths{};
};

// cache/memory.cpp has the policy for each.
enum class MemoryKind { kFullAttention, kSlidingWindow, kHybrid, kWholeState };

// Weights and their context. Only the engine's thread may use the context.
class Model {
 public:
  static constexpr int kBatchTokens = 512;
  static constexpr int kLogitRows = 64;
  // A draft model or a head reads this many texts at once, and so much of each.
  static constexpr int kDraftLanes = 4, kDraftLaneTokens = 1024;

  // Returning false from `on_progress` cancels the load.
  Model(const ModelOptions& options, std::function<bool(float)> on_progress);

  const llama_vocab* vocab() const { return llama_model_get_vocab(weights_.get()); }
  const llama_model* weights() const { return weights_.get(); }
  llama_context* context() const { return context_.get(); }
  // The draft model's or the prediction head's; null if there is neither.
  llama_context* draft_context() const { return draft ? draft->context() : head_context_.get(); }
  bool is_recurrent() const { return llama_model_is_recurrent(weights()) || memory == MemoryKind::kHybrid; }
  // The weights and the cache, with the draft model's.
  uint64_t memory_bytes() const;
  std::map<std::string, std::string> metadata() const;
  // For the batches to come. A change makes llama.cpp plan its graphs again.
  void use_adapters(AdapterScales scales) const;
  size_t adapter_count() const { return adapters_.size(); }
  // An embedding or a score that comes from a causal model's last token.
  bool pools_last_token() const;

  Footprint footprint;
  ModelKind kind = ModelKind::kText;
  int context_tokens = 0;
  int pool_tokens = 0;
  int slots = 0;  // sequences in the cache at once; id `slots` itself is scratch space
  int threads;
  int gpu_layers = 0;
  MemoryKind memory = MemoryKind::kFullAttention;
  bool is_exact = false;  // a token's logits are the same in any batch
  mutable FreeCores free_cores;
  bool uses_head = false;
  std::unique_ptr<Model> draft;
  std::optional<Footprint> draft_footprint;

 private:
  void make_context();
  void load_adapter(const std::string& path);

  Owned<llama_model, llama_model_free> weights_;
  std::vector<llama_adapter_lora*> adapters_;  // freed with the weights
  Owned<llama_context, llama_free> context_, head_context_;
};

}  // namespace llamaloop
