#include "tiny_model.h"

#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "import/gguf_writer.h"

namespace llamaloop::test {
namespace {

constexpr uint32_t kWidth = 128, kHeads = 2, kHeadSize = 64, kHidden = 128, kLayers = 2;
constexpr uint32_t kInner = 2 * kWidth, kState = 8, kRank = 16, kConvolution = 3, kExperts = 4;

// Byte-level BPE spells unprintable bytes with the code points from 256 on.
std::vector<std::string> byte_tokens() {
  std::vector<std::string> tokens;
  for (int byte = 0, spare = 256; byte < 256; byte++) {
    const int point = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
    tokens.push_back(point < 128 ? std::string{char(point)}
                                 : std::string{char(0xC0 | point >> 6), char(0x80 | (point & 63))});
  }
  return tokens;
}

class Weights {
 public:
  explicit Weights(std::string file) : file_(std::move(file)), out_(file_, std::ios::binary) {}

  void add(const std::string& name, std::vector<int64_t> shape, float mean, float spread) {
    tensors.push_back({name, shape, "F32", file_, static_cast<uint64_t>(out_.tellp()), 0});
    std::uniform_real_distribution<float> value(mean - spread, mean + spread);
    for (int64_t i = 0; i < std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); i++) {
      const float weight = value(random_);
      out_.write(reinterpret_cast<const char*>(&weight), sizeof weight);
    }
    out_.flush();
  }
  void matrix(const std::string& name, int64_t rows, int64_t columns) {
    add(name + ".weight", {rows, columns}, 0, 0.2f);
  }
  void norm(const std::string& name, int64_t size = kWidth) { add(name + ".weight", {size}, 1, 0.1f); }

  std::vector<SourceTensor> tensors;

 private:
  std::string file_;
  std::ofstream out_;
  std::mt19937 random_{7};
};

void add_recurrent_layer(Weights& weights, const std::string& layer) {
  weights.matrix(layer + "ssm_in", 2 * kInner, kWidth);
  weights.matrix(layer + "ssm_conv1d", kInner, kConvolution);
  weights.add(layer + "ssm_conv1d.bias", {kInner}, 0, 0.1f);
  weights.matrix(layer + "ssm_x", kRank + 2 * kState, kInner);
  weights.matrix(layer + "ssm_dt", kInner, kRank);
  weights.add(layer + "ssm_dt.bias", {kInner}, 0, 0.1f);
  weights.add(layer + "ssm_a", {kInner, kState}, -0.05f, 0.04f);
  weights.add(layer + "ssm_d", {kInner}, 1, 0.1f);
  weights.matrix(layer + "ssm_out", kWidth, kInner);
}

void add_delta_net(Weights& weights, const std::string& layer) {
  weights.matrix(layer + "attn_qkv", 3 * kWidth, kWidth);
  weights.matrix(layer + "ssm_conv1d", 3 * kWidth, kConvolution);
  weights.add(layer + "ssm_dt.bias", {kHeads}, 0, 0.1f);
  weights.add(layer + "ssm_a", {kHeads}, -0.05f, 0.04f);
  for (const char* name : {"ssm_beta", "ssm_alpha"}) weights.matrix(layer + name, kHeads, kWidth);
  for (const char* name : {"attn_gate", "ssm_out"}) weights.matrix(layer + name, kWidth, kWidth);
  weights.norm(layer + "ssm_norm", kHeadSize);
}

void add_layer(Weights& weights, const std::string& architecture, uint32_t index, uint32_t heads,
               bool has_experts) {
  const std::string layer = "blk." + std::to_string(index) + ".";
  weights.norm(layer + "attn_norm");
  if (architecture == "mamba") return add_recurrent_layer(weights, layer);
  if (architecture == "lfm2" && index == 0) {
    weights.matrix(layer + "shortconv.conv", kWidth, kConvolution);
    weights.matrix(layer + "shortconv.in_proj", 3 * kWidth, kWidth);
    weights.matrix(layer + "shortconv.out_proj", kWidth, kWidth);
  } else if (architecture == "qwen35" && index == 0) {
    add_delta_net(weights, layer);
  } else {
    weights.matrix(layer + "attn_q", (architecture == "qwen35" ? 2 : 1) * heads * kHeadSize, kWidth);
    for (const char* name : {"attn_k", "attn_v"}) weights.matrix(layer + name, heads * kHeadSize, kWidth);
    weights.matrix(layer + "attn_output", kWidth, heads * kHeadSize);
    if (architecture != "llama") {
      for (const char* name : {"attn_q_norm", "attn_k_norm"}) weights.norm(layer + name, kHeadSize);
    }
  }
  if (architecture == "gemma3") {
    for (const char* name : {"post_attention_norm", "post_ffw_norm"}) weights.norm(layer + name);
  }
  weights.norm(layer + (architecture == "qwen35" ? "post_attention_norm" : "ffn_norm"));
  if (has_experts) weights.matrix(layer + "ffn_gate_inp", kExperts, kWidth);
  for (const std::string name : {"ffn_gate", "ffn_up", "ffn_down"}) {
    has_experts ? weights.add(layer + name + "_exps.weight", {kExperts, kHidden, kWidth}, 0, 0.2f)
                : weights.matrix(layer + name, kHidden, kWidth);
  }
}

// Gemma 3's cells see each other, and Qwen2-VL's take positions in two dimensions.
void write_projector(const std::string& path, const std::string& type) {
  constexpr uint32_t kPatch = 4, kSide = 64;
  const bool is_qwen = type == "qwen2vl_merger";
  Weights weights(path + ".weights");
  weights.add("v.patch_embd.weight", {kWidth, 3, kPatch, kPatch}, 0, 0.2f);
  for (const std::string name : {"attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"}) {
    weights.matrix("v.blk.0." + name, kWidth, kWidth);
    weights.add("v.blk.0." + name + ".bias", {kWidth}, 0, 0.1f);
  }
  for (const char* name : {"v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"}) weights.norm(name);
  if (is_qwen) {
    weights.add("v.patch_embd.weight.1", {kWidth, 3, kPatch, kPatch}, 0, 0.2f);
    weights.add("mm.0.weight", {kWidth, 4 * kWidth}, 0, 0.05f);
    weights.add("mm.2.weight", {kWidth, kWidth}, 0, 0.05f);
    for (const char* name : {"mm.0.bias", "mm.2.bias"}) weights.add(name, {kWidth}, 0, 0.1f);
  } else {
    weights.matrix("v.position_embd", kSide / kPatch * kSide / kPatch, kWidth);
    weights.add("mm.input_projection.weight", {kWidth, kWidth}, 0, 0.2f);
    weights.norm("mm.soft_emb_norm");
  }
  write_gguf(path,
             {{"general.architecture", std::string("clip")},
              {"clip.projector_type", type},
              {"clip.has_vision_encoder", true},
              {"clip.vision.embedding_length", kWidth},
              {"clip.vision.feed_forward_length", kWidth},
              {"clip.vision.projection_dim", kWidth},
              {"clip.vision.block_count", 1u},
              {"clip.vision.attention.head_count", kHeads},
              {"clip.vision.attention.layer_norm_epsilon", 1e-6f},
              {"clip.vision.projector.scale_factor", 2u},
              {"clip.vision.image_size", kSide},
              {"clip.vision.patch_size", kPatch},
              {"clip.vision.image_mean", std::vector<float>(3, 0.5f)},
              {"clip.vision.image_std", std::vector<float>(3, 0.5f)}},
             weights.tensors, [](float) {});
  std::filesystem::remove(path + ".weights");
}

}  // namespace

void write_tiny_model(const std::string& path, const std::string& kind,
                      const std::vector<std::string>& markers) {
  if (kind.rfind("clip_", 0) == 0) return write_projector(path, kind.substr(5));
  const bool is_wide = kind == "llama_wide", has_experts = kind == "llama_experts",
             has_delta_net = kind.rfind("qwen35", 0) == 0, has_head = kind == "qwen35_head";
  const std::string architecture = kind.substr(0, kind.find('_'));
  const uint32_t heads = is_wide ? 128 : kHeads, layers = is_wide ? 32 : kLayers;
  std::vector<std::string> tokens = byte_tokens();
  tokens.insert(tokens.end(), {"<|im_end|>", "<|im_start|>", "ab", "abc"});
  tokens.insert(tokens.end(), markers.begin(), markers.end());
  std::vector<int32_t> types(kFirstMarker, 1);
  types[kEnd] = types[kStart] = 3;
  types.resize(tokens.size(), 4);

  const std::string own = architecture + ".";
  const bool is_hybrid = architecture == "lfm2";
  std::vector<std::pair<std::string, MetadataValue>> metadata{
      {"general.architecture", architecture},
      {own + "context_length", 8192u},
      {own + "embedding_length", kWidth},
      {own + "feed_forward_length", kHidden},
      {own + "block_count", layers + has_head},
      {own + "attention.head_count", architecture == "mamba" ? 0 : heads},
      {own + "attention.key_length", kHeadSize},
      {own + "attention.value_length", kHeadSize},
      {own + "attention.layer_norm_rms_epsilon", 1e-5f},
      {own + "shortconv.l_cache", kConvolution},
      {own + "ssm.conv_kernel", kConvolution},
      {own + "ssm.inner_size", has_delta_net ? kWidth : kInner},
      {own + "ssm.state_size", has_delta_net ? kHeadSize : kState},
      {own + "ssm.time_step_rank", has_delta_net ? kHeads : kRank},
      {"tokenizer.ggml.model", std::string("gpt2")},
      {"tokenizer.ggml.pre", std::string("gpt-2")},
      {"tokenizer.ggml.tokens", tokens},
      {"tokenizer.ggml.token_type", types},
      {"tokenizer.ggml.merges", std::vector<std::string>{"a b", "ab c"}},
      {"tokenizer.ggml.eos_token_id", uint32_t{kEnd}},
      {"tokenizer.ggml.bos_token_id", uint32_t{kStart}},
      {"tokenizer.ggml.suppress_tokens", std::vector<int32_t>{kSuppressed}},
      {"tokenizer.ggml.add_bos_token", false},
      {"tokenizer.chat_template",
       std::string("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
                   "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")},
  };
  if (kind == "qwen3_embedder") metadata.emplace_back(own + "pooling_type", 3u);
  if (kind == "qwen3_reranker") {
    metadata.insert(
        metadata.end(),
        {{own + "pooling_type", 4u},
         {own + "classifier.output_labels", std::vector<std::string>{"yes", "no"}},
         {"tokenizer.chat_template.rerank", std::string("<|im_start|>Q: {query}\nD: {document}<|im_end|>")}});
  }
  if (has_head) metadata.emplace_back(own + "nextn_predict_layers", 1u);
  if (is_hybrid) metadata.emplace_back(own + "attention.head_count_kv", std::vector<int32_t>{0, kHeads});
  if (has_experts)
    metadata.insert(metadata.end(), {{own + "expert_count", kExperts}, {own + "expert_used_count", 2u}});
  if (has_delta_net) {
    metadata.insert(metadata.end(), {{own + "ssm.group_count", kHeads},
                                     {own + "full_attention_interval", 2u},
                                     {own + "rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0}}});
  }
  if (architecture == "gemma3") {
    metadata.emplace_back(own + "attention.sliding_window", 32u);
    metadata.emplace_back(own + "attention.sliding_window_pattern", 2u);
  }

  Weights weights(path + ".weights");
  weights.matrix("token_embd", tokens.size(), kWidth);
  weights.matrix("output", tokens.size(), kWidth);
  weights.norm(is_hybrid ? "token_embd_norm" : "output_norm");
  for (uint32_t layer = 0; layer < layers + has_head; layer++)
    add_layer(weights, architecture, layer, heads, has_experts);
  if (kind == "qwen3_reranker") weights.matrix("cls.output", 2, kWidth);
  if (has_head) {
    const std::string head = "blk." + std::to_string(layers) + ".nextn.";
    weights.matrix(head + "eh_proj", kWidth, 2 * kWidth);
    for (const char* name : {"enorm", "hnorm"}) weights.norm(head + name);
  }
  write_gguf(has_experts ? path + ".floats" : path, metadata, weights.tensors, [](float) {});
  // As in real files: the kernels take experts that are quantised.
  if (has_experts) quantize_gguf(path + ".floats", path, "Q8_0", 1);
  std::filesystem::remove(path + ".floats");
  std::filesystem::remove(path + ".weights");
}

}  // namespace llamaloop::test
