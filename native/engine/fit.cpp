#include "engine/fit.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>
#include <stdexcept>

#include "engine/runtime.h"
#include "engine/types.h"
#include "gguf.h"
#include "llama.h"

namespace llamaloop {
namespace {

constexpr int kLargestDefaultContext = 131072;
constexpr int kSmallestDefaultContext = 4096;
constexpr int kLongestDefaultInput = 2048;
constexpr uint64_t kGpuWorkspaceBytes = 1024ull << 20;

// A size may be one number, or one for each layer.
std::vector<uint32_t> read_sizes(const gguf_context* header, const std::string& key, uint32_t absent) {
  const int64_t id = gguf_find_key(header, key.c_str());
  if (id < 0) return {absent};
  const gguf_type type = gguf_get_kv_type(header, id);
  if (type == GGUF_TYPE_UINT32) return {gguf_get_val_u32(header, id)};
  if (type != GGUF_TYPE_ARRAY || gguf_get_arr_n(header, id) == 0) return {absent};
  const gguf_type element = gguf_get_arr_type(header, id);
  if (element != GGUF_TYPE_UINT32 && element != GGUF_TYPE_INT32) return {absent};
  const auto* sizes = static_cast<const uint32_t*>(gguf_get_arr_data(header, id));
  return {sizes, sizes + gguf_get_arr_n(header, id)};
}

// The largest of them.
uint32_t read_size(const gguf_context* header, const std::string& key, uint32_t absent = 0) {
  const std::vector<uint32_t> sizes = read_sizes(header, key, absent);
  return *std::max_element(sizes.begin(), sizes.end());
}

// llama.cpp can run these architectures' prediction heads. Other files may have one too.
const std::set<std::string_view> kRunsPredictionHead{
    "bailingmoe3", "cohere2moe",     "deepseek2", "deepseek32", "glm-dsa",   "glm4moe",  "glm5-next", "hy_v3",
    "mimo2",       "nemotron_h_moe", "qwen35",    "qwen35moe",  "qwen3next", "qwen4exp", "step35"};

uint64_t hash_vocabulary(const gguf_context* header) {
  const int64_t tokens = gguf_find_key(header, "tokenizer.ggml.tokens");
  if (tokens < 0 || gguf_get_kv_type(header, tokens) != GGUF_TYPE_ARRAY ||
      gguf_get_arr_type(header, tokens) != GGUF_TYPE_STRING)
    return 0;
  const std::vector<uint32_t> types =
      read_sizes(header, "tokenizer.ggml.token_type", LLAMA_TOKEN_TYPE_NORMAL);
  uint64_t hash = 0;
  for (size_t id = 0; id < gguf_get_arr_n(header, tokens); id++) {
    if (id >= types.size() || types[id] == LLAMA_TOKEN_TYPE_NORMAL)
      hash += std::hash<std::string_view>()(gguf_get_arr_str(header, tokens, id)) * (2 * id + 1);
  }
  return hash;
}

using Header = Owned<gguf_context, gguf_free>;

// Checks one file of a model, and adds its tensors to `footprint`.
Header read_part(const std::string& path, Footprint& footprint) {
  const auto file = std::filesystem::u8path(path);
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw std::runtime_error("the file cannot be opened");
  std::string magic(4, '\0');
  stream.read(magic.data(), 4);
  if (magic != GGUF_MAGIC) throw std::runtime_error("it is not a GGUF file");

  take_logged_error();
  Header owner(gguf_init_from_file(path.c_str(), {true, nullptr}));
  const gguf_context* header = owner.get();
  if (!header) throw std::runtime_error("its header is truncated or damaged: " + take_logged_error());

  uint64_t end = 0;
  for (int64_t i = 0; i < gguf_get_n_tensors(header); i++) {
    const int64_t* sizes = gguf_get_tensor_ne(header, i);
    footprint.has_prediction_head |=
        std::strstr(gguf_get_tensor_name(header, i), ".nextn.eh_proj.") != nullptr;
    footprint.parameters += sizes[0] * sizes[1] * sizes[2] * sizes[3];
    end = std::max<uint64_t>(end, gguf_get_data_offset(header) + gguf_get_tensor_offset(header, i) +
                                      gguf_get_tensor_size(header, i));
  }
  const uint64_t size = std::filesystem::file_size(file);
  if (size < end) {
    throw std::runtime_error("the file is truncated: it has " + std::to_string(size) + " of " +
                             std::to_string(end) + " bytes");
  }
  footprint.weight_bytes += size;
  if (gguf_find_tensor(header, "cls.weight") >= 0) footprint.kind = ModelKind::kRerank;
  return owner;
}

void read_later_parts(const std::string& first, const gguf_context* header, Footprint& footprint) {
  const int64_t key = gguf_find_key(header, "split.count");
  const int count =
      key >= 0 && gguf_get_kv_type(header, key) == GGUF_TYPE_UINT16 ? gguf_get_val_u16(header, key) : 1;
  if (count < 2) return;
  std::vector<char> stem(first.size() + 1), path(first.size() + 1);
  if (llama_split_prefix(stem.data(), stem.size(), first.c_str(), 0, count) <= 0) {
    throw std::runtime_error("it is the first of " + std::to_string(count) +
                             " parts, so its name must end like -00001-of-00002.gguf");
  }
  for (int part = 1; part < count; part++) {
    llama_split_path(path.data(), path.size(), stem.data(), part, count);
    try {
      read_part(path.data(), footprint);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("its part " + std::string(path.data()) + ": " + error.what());
    }
  }
}

}  // namespace

Footprint read_footprint(const std::string& path) {
  Footprint footprint;
  const Header owner = read_part(path, footprint);
  const gguf_context* header = owner.get();
  const int64_t name = gguf_find_key(header, "general.architecture");
  if (name < 0 || gguf_get_kv_type(header, name) != GGUF_TYPE_STRING) {
    throw std::runtime_error("it names no architecture; of a split model, give the first part");
  }
  const std::string prefix = std::string(gguf_get_val_str(header, name)) + ".";
  const uint32_t heads = read_size(header, prefix + "attention.head_count");
  const uint32_t head_size = heads ? read_size(header, prefix + "embedding_length") / heads : 0;
  const uint64_t cell = uint64_t{read_size(header, prefix + "attention.key_length", head_size)} +
                        read_size(header, prefix + "attention.value_length", head_size);
  read_later_parts(path, header, footprint);

  const uint32_t pooling = read_size(header, prefix + "pooling_type", LLAMA_POOLING_TYPE_NONE);
  if (pooling != LLAMA_POOLING_TYPE_NONE && footprint.kind == ModelKind::kText)
    footprint.kind = pooling == LLAMA_POOLING_TYPE_RANK ? ModelKind::kRerank : ModelKind::kEmbedding;
  const bool is_causal =
      prefix.find("bert") == prefix.npos && gguf_find_key(header, (prefix + "attention.causal").c_str()) < 0;
  footprint.pools_last_token = is_causal && (pooling == LLAMA_POOLING_TYPE_LAST ||
                                             (pooling == LLAMA_POOLING_TYPE_RANK && prefix == "qwen3."));
  footprint.has_prediction_head &= kRunsPredictionHead.count(gguf_get_val_str(header, name)) > 0;
  footprint.vocabulary_hash = hash_vocabulary(header);
  footprint.file_type = read_size(header, "general.file_type", LLAMA_FTYPE_GUESSED);
  footprint.layers = read_size(header, prefix + "block_count");
  footprint.trained_context = read_size(header, prefix + "context_length", kSmallestDefaultContext);
  // A hybrid gives its recurrent layers no heads, or says how often a layer attends.
  const std::vector<uint32_t> by_layer = read_sizes(header, prefix + "attention.head_count_kv", heads);
  const uint32_t interval = std::max(1u, read_size(header, prefix + "full_attention_interval"));
  const uint64_t all_heads = by_layer.size() > 1
                                 ? std::accumulate(by_layer.begin(), by_layer.end(), uint64_t{0})
                                 : uint64_t{by_layer[0]} * (footprint.layers / interval);
  footprint.cache_bytes_per_token = cell * all_heads * sizeof(uint16_t);
  return footprint;
}

Fit fit_model(const Footprint& model, int context, uint64_t host_bytes, uint64_t gpu_bytes) {
  const uint64_t gpu_room = gpu_bytes - std::min(gpu_bytes, kGpuWorkspaceBytes);
  if (model.kind != ModelKind::kText) {
    // An input is one batch, and positions past the trained ones would abort.
    context = std::min(context ? context : kLongestDefaultInput, model.trained_context);
  } else if (context == 0) {
    // Every layer on the GPU is worth more than a long context. In RAM, cells take memory only once they
    // are used, and a full pool leaves a quarter of what is spare.
    const uint64_t spare = host_bytes - std::min(host_bytes, model.weight_bytes);
    const uint64_t room =
        model.bytes_with(kSmallestDefaultContext) <= gpu_room ? gpu_room : model.weight_bytes + spare / 4 * 3;
    context = std::min(model.trained_context, kLargestDefaultContext);
    while (context > kSmallestDefaultContext && model.bytes_with(context) > room)
      context = (context - 1) / kSmallestDefaultContext * kSmallestDefaultContext;
  }
  const int parts = model.layers + 1;  // llama.cpp counts the output as a layer
  const uint64_t part_bytes = model.bytes_with(context) / parts + 1;
  return {context, model.bytes_with(context) <= gpu_room ? parts : static_cast<int>(gpu_room / part_bytes)};
}

}  // namespace llamaloop
