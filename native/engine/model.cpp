#include "engine/model.h"

#include <algorithm>
#include <future>
#include <stdexcept>
#include <utility>

#include "engine/runtime.h"
#include "kernels/kernels.h"
#include "kernels/pages.h"
#include "llama-ext.h"

namespace llamaloop {
namespace {

constexpr int kDraftPoolTokens = Model::kDraftLanes * Model::kDraftLaneTokens;
// Each takes a copy of every slot's recurrent state, and the time to write one.
constexpr int kRollbackTokens = 3;

// llama.cpp uses integrated GPUs only when there is no other.
uint64_t free_gpu_bytes() {
  uint64_t discrete = 0, integrated = 0;
  for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
    ggml_backend_dev_t device = ggml_backend_dev_get(i);
    size_t free = 0, total = 0;
    ggml_backend_dev_memory(device, &free, &total);
    if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU) discrete += free;
    if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU) integrated += free;
  }
  return discrete ? discrete : integrated;
}

MemoryKind memory_of(const llama_model* weights) {
  char architecture[32] = "";
  llama_model_meta_val_str(weights, "general.architecture", architecture, sizeof architecture);
  // DeepSeek V4's cache aborts on a copy of a range.
  if (llama_model_is_recurrent(weights) || std::string_view(architecture) == "deepseek4")
    return MemoryKind::kWholeState;
  if (llama_model_is_hybrid(weights)) return MemoryKind::kHybrid;
  return llama_model_n_swa(weights) > 0 ? MemoryKind::kSlidingWindow : MemoryKind::kFullAttention;
}

template <class Work>
auto naming_draft(const std::string& path, Work work) try {
  return work();
} catch (const std::runtime_error& error) {
  throw std::runtime_error("its draft model " + path + " cannot be used: " + error.what());
}

Footprint read_draft_footprint(const std::string& path, const Footprint& model) {
  const Footprint draft = read_footprint(path);
  if (draft.kind != ModelKind::kText) throw std::runtime_error("it writes no text");
  if (draft.vocabulary_hash != model.vocabulary_hash) throw std::runtime_error("it has another vocabulary");
  return draft;
}

std::unique_ptr<Model> load_draft(const ModelOptions& beside) {
  ModelOptions options = beside;
  options.path = std::exchange(options.draft_path, {});
  options.context = options.pool = kDraftPoolTokens;
  options.use_head = false;
  options.adapter_paths = {};
  return naming_draft(options.path,
                      [&] { return std::make_unique<Model>(options, [](float) { return true; }); });
}

}  // namespace

Model::Model(const ModelOptions& options, std::function<bool(float)> on_progress)
    : threads(options.threads), free_cores(options.threads) {
  footprint = read_footprint(options.path);
  kind = footprint.kind;
  if (kind == ModelKind::kText && !options.draft_path.empty()) {
    draft_footprint =
        naming_draft(options.draft_path, [&] { return read_draft_footprint(options.draft_path, footprint); });
  }
  std::future<std::unique_ptr<Model>> loading_draft;
  if (draft_footprint && !options.describe_only) {
    loading_draft = std::async(std::launch::async, load_draft, options);
    // A GPU's free memory is known only afterwards.
    if (options.use_gpu && free_gpu_bytes() > 0) loading_draft.wait();
  }
  uses_head = options.use_head && footprint.has_prediction_head && !draft_footprint;
  const uint64_t draft_bytes = draft_footprint ? draft_footprint->bytes_with(kDraftPoolTokens) : 0;
  const Fit fit =
      fit_model(footprint, options.context, options.host_bytes - std::min(options.host_bytes, draft_bytes),
                options.use_gpu ? free_gpu_bytes() : 0);
  context_tokens = fit.context;
  pool_tokens = std::max(fit.context, options.pool);
  gpu_layers = fit.gpu_layers;
  is_exact = gpu_layers == 0 && kernels::are_exact();

  ggml_backend_dev_t no_devices[] = {nullptr};
  llama_model_params load = llama_model_default_params();
  load.n_gpu_layers = gpu_layers;
  if (gpu_layers == 0) load.devices = no_devices;
  load.progress_callback_user_data = &on_progress;
  load.progress_callback = [](float done, void* report) {
    return (*static_cast<std::function<bool(float)>*>(report))(done);
  };
  load.vocab_only = options.describe_only;
  load.load_mtp = uses_head;
  kernels::configure(load);
  take_logged_error();
  weights_.reset(llama_model_load_from_file(options.path.c_str(), load));
  if (!weights_) {
    std::string reason = take_logged_error();
    if (reason.find("unknown model architecture") != reason.npos)
      reason += "; a newer llamaloop may know it, or take a profile from `llamaloop ls`";
    throw std::runtime_error(reason);
  }
  if ((kind == ModelKind::kText && llama_model_has_encoder(weights())) ||
      llama_model_is_diffusion(weights()) || llama_vocab_type(vocab()) == LLAMA_VOCAB_TYPE_NONE) {
    throw std::runtime_error("it is not a model that writes text token by token");
  }

  // Weights that were packed, repacked or sent to a GPU are not read from the file again.
  kernels::release_mapped_file(options.path);
  if (options.describe_only) return;
  for (const std::string& path : options.adapter_paths) load_adapter(path);
  make_context();
  if (loading_draft.valid()) draft = loading_draft.get();
}

uint64_t Model::memory_bytes() const {
  return footprint.bytes_with(pool_tokens) +
         (draft_footprint ? draft_footprint->bytes_with(kDraftPoolTokens) : 0);
}

void Model::load_adapter(const std::string& path) {
  const auto refuse = [&](const std::string& reason) {
    throw std::runtime_error("its adapter " + path + " cannot be used: " + reason);
  };
  if (kind != ModelKind::kText) refuse("the model writes no text");
  take_logged_error();
  llama_adapter_lora* adapter = llama_adapter_lora_init(weights_.get(), path.c_str());
  if (!adapter) refuse(take_logged_error());
  if (llama_adapter_get_alora_n_invocation_tokens(adapter) > 0) refuse("activated LoRA is not supported");
  adapters_.push_back(adapter);
}

void Model::use_adapters(AdapterScales scales) const {
  if (adapters_.empty()) return;
  scales.resize(adapters_.size());
  llama_set_adapters_lora(context(), const_cast<llama_adapter_lora**>(adapters_.data()), scales.size(),
                          scales.data());
}

bool Model::pools_last_token() const { return kind != ModelKind::kText && footprint.pools_last_token; }

void Model::make_context() {
  memory = memory_of(weights());
  // A window or a recurrent state is allocated for every slot, used or not.
  slots = memory == MemoryKind::kFullAttention ? 32 : 8;

  llama_context_params run = llama_context_default_params();
  run.n_ctx = std::max(pool_tokens, kBatchTokens);  // llama.cpp cuts the batch down to the context
  run.n_batch = run.n_ubatch = kBatchTokens;
  run.n_seq_max = slots + 1;
  run.n_outputs_max = kLogitRows;
  run.n_threads = run.n_threads_batch = threads;
  run.kv_unified = true;
  run.swa_full = false;
  run.no_perf = true;
  // Snapshots pay where most steps end in a wrong guess. A GPU's memory is not fitted to them.
  if (is_recurrent() && (uses_head || draft_footprint) && gpu_layers == 0) run.n_rs_seq = kRollbackTokens;
  if (kind != ModelKind::kText) {
    run.embeddings = true;
    // Pooling aborts unless every token of a batch is an output and the sequences divide it evenly.
    run.n_seq_max = slots;
    run.n_ctx = GGML_PAD(context_tokens, kBatchTokens);
    run.n_outputs_max = run.n_batch = run.n_ubatch = pools_last_token() ? kBatchTokens : run.n_ctx;
    if (kind == ModelKind::kRerank) run.pooling_type = LLAMA_POOLING_TYPE_RANK;
  }
  kernels::configure(run);
  context_.reset(llama_init_from_model(weights_.get(), run));
  if (!context_) {
    throw std::runtime_error("a context of " + std::to_string(pool_tokens) +
                             " tokens could not be made: " + take_logged_error());
  }
  if (kind == ModelKind::kText && !llama_get_memory(context())) {
    throw std::runtime_error("it is an embedding model that does not say how to pool");
  }
  if (!uses_head) return;

  run.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
  run.n_ctx = kDraftPoolTokens;
  run.n_seq_max = run.n_outputs_max = 2 * kDraftLanes;
  run.n_rs_seq = 0;
  // If there is no room for it, the model runs without.
  head_context_.reset(llama_init_from_model(weights_.get(), run));
  uses_head = head_context_ != nullptr;
  if (!uses_head) return;
  llama_set_embeddings_nextn(context(), true, /*masked=*/false);
  llama_set_embeddings_nextn(head_context_.get(), true, /*masked=*/true);
}

std::map<std::string, std::string> Model::metadata() const {
  const auto read = [&](auto getter, int index) {
    std::string text(std::max(0, getter(weights(), index, nullptr, 0)), '\0');
    getter(weights(), index, text.data(), text.size() + 1);
    return text;
  };
  std::map<std::string, std::string> entries;
  for (int i = 0; i < llama_model_meta_count(weights()); i++) {
    entries[read(llama_model_meta_key_by_index, i)] = read(llama_model_meta_val_str_by_index, i);
  }
  return entries;
}

}  // namespace llamaloop
