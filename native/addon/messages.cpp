#include "addon/messages.h"

#include "addon/values.h"

namespace llamaloop {
namespace {

Sampling sampling_from(const Napi::Object& from) {
  Sampling sampling;
  sampling.temperature = number<float>(from, "temperature");
  sampling.top_k = number<int>(from, "topK");
  sampling.top_p = number<float>(from, "topP");
  sampling.min_p = number<float>(from, "minP");
  sampling.typical_p = number<float>(from, "typicalP");
  sampling.repeat_penalty = number<float>(from, "repeatPenalty");
  sampling.repeat_window = number<int>(from, "repeatWindow");
  sampling.presence_penalty = number<float>(from, "presencePenalty");
  sampling.frequency_penalty = number<float>(from, "frequencyPenalty");
  sampling.seed = number<uint64_t>(from, "seed");
  sampling.is_seeded = flag(from, "isSeeded");
  sampling.logit_bias = list(from.Get("logitBias"), [](const Napi::Value& entry) {
    const auto pair = entry.As<Napi::Object>();
    return std::pair(number<Token>(pair, "token"), number<float>(pair, "bias"));
  });
  return sampling;
}

Napi::Object js_tally(Napi::Env env, const Tally& tally) {
  Napi::Object out = Napi::Object::New(env);
  out["cached"] = double(tally.cached);
  static constexpr const char* kMissNames[] = {"", "changed", "evicted", "no_checkpoint"};
  if (tally.miss != Miss::kNone) out["miss"] = kMissNames[static_cast<int>(tally.miss)];
  out["missedAt"] = double(tally.missed_at);
  out["forced"] = double(tally.forced);
  out["drafted"] = double(tally.drafted);
  out["accepted"] = double(tally.accepted);
  out["passes"] = double(tally.passes);
  out["queueMs"] = tally.queue_ms;
  out["promptMs"] = tally.prompt_ms;
  out["predictedMs"] = tally.predicted_ms;
  return out;
}

Napi::Object js_logprobs(Napi::Env env, const Logprobs& logprobs) {
  Napi::Object out = Napi::Object::New(env);
  out["logprob"] = logprobs.chosen;
  out["top"] = js_array(env, logprobs.top, [&](const ScoredToken& alternative) {
    Napi::Object entry = Napi::Object::New(env);
    entry["token"] = alternative.token;
    entry["logprob"] = alternative.score;
    return entry;
  });
  return out;
}

}  // namespace

Grammar grammar_of(const Napi::Value& value) { return *value.As<Napi::External<Grammar>>().Data(); }

std::shared_ptr<const Image> image_from(const Napi::Object& from) {
  return std::make_shared<const Image>(
      Image{elements<uint8_t>(from.Get("file")), elements<uint32_t>(from.Get("hash"))});
}

Request request_from(const Napi::Object& from) {
  Request request;
  request.id = number<RequestId>(from, "id");
  request.scope = text(from, "scope");
  request.cache_key = text(from, "cacheKey");
  request.prompt = elements<Token>(from.Get("prompt"));
  request.max_tokens = number<size_t>(from, "maxTokens");
  request.sampling = sampling_from(from.Get("sampling").As<Napi::Object>());
  request.sampling.avoided_first = elements<Token>(from.Get("avoidedFirst"));
  request.top_logprobs = number<int>(from, "topLogprobs");
  if (from.Get("grammar").IsExternal()) request.grammar = grammar_of(from.Get("grammar"));
  request.replayed = number<size_t>(from, "replayed");
  request.chunks = list(from.Get("chunks"), [](const Napi::Value& entry) {
    const auto chunk = entry.As<Napi::Object>();
    return Chunk{number<size_t>(chunk, "end"), flag(chunk, "isStable")};
  });
  request.images = list(from.Get("images"), [](const Napi::Value& entry) {
    const auto placed = entry.As<Napi::Object>();
    return PlacedImage{number<size_t>(placed, "start"), image_from(placed)};
  });
  request.adapters = elements<float>(from.Get("adapters"));
  request.draft_hints = elements<Token>(from.Get("draftHints"));
  return request;
}

Napi::Object js_update(Napi::Env env, const Update& update) {
  static constexpr const char* kFinishNames[] = {"stop", "length", "cancelled", "error"};
  Napi::Object out = Napi::Object::New(env);
  out["id"] = update.id;
  out["tokens"] = js_array(env, update.tokens, [&](Token token) { return Napi::Number::New(env, token); });
  if (!update.logprobs.empty()) {
    out["logprobs"] =
        js_array(env, update.logprobs, [&](const Logprobs& item) { return js_logprobs(env, item); });
  }
  if (update.finish) {
    out["finish"] = kFinishNames[static_cast<int>(*update.finish)];
    out["error"] = update.error;
    out["grammarIsAtFault"] = update.grammar_is_at_fault;
    out["tally"] = js_tally(env, update.tally);
  }
  return out;
}

Napi::Object js_model_facts(Napi::Env env, const Model& model, const Vocabulary& vocabulary) {
  std::vector<uint8_t> bytes;
  std::vector<uint32_t> offsets{0}, attributes;
  for (Token token = 0; token < vocabulary.size(); token++) {
    const std::string& piece = vocabulary.piece(token);
    bytes.insert(bytes.end(), piece.begin(), piece.end());
    offsets.push_back(static_cast<uint32_t>(bytes.size()));
    attributes.push_back(llama_vocab_get_attr(model.vocab(), token));
  }
  Napi::Object metadata = Napi::Object::New(env), out = Napi::Object::New(env);
  for (const auto& [key, value] : model.metadata()) metadata[key] = value;
  out["metadata"] = metadata;
  out["pieceBytes"] = typed_array(env, bytes);
  out["pieceOffsets"] = typed_array(env, offsets);
  out["tokenAttributes"] = typed_array(env, attributes);
  out["bos"] = llama_vocab_bos(model.vocab());
  out["eos"] = llama_vocab_eos(model.vocab());
  const auto [opening, closing] = vocabulary.frame();
  out["opening"] = typed_array(env, opening);
  out["closing"] = typed_array(env, closing);
  out["infill"] =
      typed_array(env, Tokens{llama_vocab_fim_pre(model.vocab()), llama_vocab_fim_suf(model.vocab()),
                              llama_vocab_fim_mid(model.vocab())});
  out["contextTokens"] = model.context_tokens;
  out["poolTokens"] = model.pool_tokens;
  out["gpuLayers"] = model.gpu_layers;
  const Footprint& footprint = model.footprint;
  out["kind"] = model.kind == ModelKind::kText     ? "text"
                : model.kind == ModelKind::kRerank ? "rerank"
                                                   : "embedding";
  out["parameters"] = double(footprint.parameters);
  out["quantization"] = llama_ftype_name(static_cast<llama_ftype>(footprint.file_type));
  out["weightBytes"] = double(footprint.weight_bytes);
  out["memoryBytes"] = double(model.memory_bytes());
  if (model.draft_footprint || model.uses_head) out["drafter"] = model.uses_head ? "head" : "model";
  return out;
}

}  // namespace llamaloop
