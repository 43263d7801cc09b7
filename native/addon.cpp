// The only file that knows Node-API. lib/engine/addon.ts describes this surface and checks what
// goes into it; the guards here and below only keep mistakes from crashing the process.

#include <napi.h>

#include <atomic>
#include <cstring>

#include "engine/encoder.h"
#include "engine/engine.h"
#include "engine/runtime.h"
#include "import/gguf_writer.h"

namespace llamaloop {
namespace {

template <class T>
T number(const Napi::Object& from, const char* key) {
  const Napi::Number value = from.Get(key).As<Napi::Number>();
  if constexpr (std::is_floating_point_v<T>) return static_cast<T>(value.DoubleValue());
  return static_cast<T>(value.Int64Value());
}

std::string text(const Napi::Value& value) { return value.As<Napi::String>(); }
std::string text(const Napi::Object& from, const char* key) { return text(from.Get(key)); }
bool flag(const Napi::Object& from, const char* key) { return from.Get(key).ToBoolean(); }

template <class Convert>
auto list(const Napi::Value& value, Convert convert) {
  const Napi::Array array = value.As<Napi::Array>();
  std::vector<decltype(convert(value))> items;
  for (uint32_t i = 0; i < array.Length(); i++) items.push_back(convert(array.Get(i)));
  return items;
}

template <class T>
std::vector<T> elements(const Napi::Value& value) {
  const auto array = value.As<Napi::TypedArrayOf<T>>();
  if (array.ElementSize() != sizeof(T)) throw Napi::TypeError::New(value.Env(), "wrong kind of typed array");
  return std::vector<T>(array.Data(), array.Data() + array.ElementLength());
}

template <class T>
Napi::TypedArrayOf<T> typed_array(Napi::Env env, const std::vector<T>& values) {
  auto array = Napi::TypedArrayOf<T>::New(env, values.size());
  std::copy(values.begin(), values.end(), array.Data());
  return array;
}

template <class Items, class Convert>
Napi::Array js_array(Napi::Env env, Items&& items, Convert convert) {
  Napi::Array array = Napi::Array::New(env, items.size());
  uint32_t index = 0;
  for (auto&& item : items) array[index++] = convert(item);
  return array;
}

Napi::Array js_strings(Napi::Env env, const std::vector<std::string>& texts) {
  return js_array(env, texts, [&](const std::string& item) { return Napi::String::New(env, item); });
}

// Runs `work(report)` on the thread pool, and resolves with `settle(env, result)`.
template <class Work, class Settle>
class Task : public Napi::AsyncProgressWorker<float> {
 public:
  Task(Napi::Env env, Work work, Settle settle, Napi::Value on_progress)
      : AsyncProgressWorker(env), deferred(env), work_(std::move(work)), settle_(std::move(settle)) {
    if (!on_progress.IsEmpty() && on_progress.IsFunction())
      on_progress_.Reset(on_progress.As<Napi::Function>(), 1);
  }
  Napi::Promise::Deferred deferred;

 private:
  using Report = std::function<void(float)>;

  void Execute(const ExecutionProgress& progress) override {
    result_.emplace(work_(Report([&](float done) { progress.Send(&done, 1); })));
  }
  void OnProgress(const float* done, size_t count) override {
    if (count > 0 && !on_progress_.IsEmpty()) on_progress_.Call({Napi::Number::New(Env(), *done)});
  }
  void OnOK() override { deferred.Resolve(settle_(Env(), std::move(*result_))); }
  void OnError(const Napi::Error& error) override { deferred.Reject(error.Value()); }

  Work work_;
  Settle settle_;
  Napi::FunctionReference on_progress_;
  std::optional<std::invoke_result_t<Work, Report>> result_;
};

template <class Work, class Settle>
Napi::Value in_background(Napi::Env env, Work work, Settle settle, Napi::Value on_progress = {}) {
  auto* task = new Task(env, std::move(work), std::move(settle), on_progress);  // deletes itself
  const Napi::Promise promise = task->deferred.Promise();
  task->Queue();
  return promise;
}

Napi::Value nothing(Napi::Env env, bool) { return env.Undefined(); }

// Shared with background tasks, so that closing a model never frees what one of them is reading.
struct Loaded {
  Loaded(const ModelOptions& options, std::function<bool(float)> on_progress)
      : model(options, std::move(on_progress)),
        vocabulary(model.vocab()),
        compiler(vocabulary),
        encoder(model, vocabulary) {}
  Model model;
  Vocabulary vocabulary;
  GrammarCompiler compiler;
  Encoder encoder;
};

// Usable only through the model that compiled it, which keeps its tokenizer alive.
using Grammar = std::shared_ptr<const Constraint>;

Grammar grammar_of(const Napi::Value& value) { return *value.As<Napi::External<Grammar>>().Data(); }

Sampling sampling_from(const Napi::Object& from) {
  Sampling sampling;
  sampling.temperature = number<float>(from, "temperature");
  sampling.top_k = number<int>(from, "topK");
  sampling.top_p = number<float>(from, "topP");
  sampling.min_p = number<float>(from, "minP");
  sampling.repeat_penalty = number<float>(from, "repeatPenalty");
  sampling.repeat_window = number<int>(from, "repeatWindow");
  sampling.presence_penalty = number<float>(from, "presencePenalty");
  sampling.frequency_penalty = number<float>(from, "frequencyPenalty");
  sampling.seed = number<uint64_t>(from, "seed");
  sampling.logit_bias = list(from.Get("logitBias"), [](const Napi::Value& entry) {
    const auto pair = entry.As<Napi::Object>();
    return std::pair(number<Token>(pair, "token"), number<float>(pair, "bias"));
  });
  return sampling;
}

Request request_from(const Napi::Object& from) {
  Request request;
  request.id = number<RequestId>(from, "id");
  request.scope = text(from, "scope");
  request.prompt = elements<Token>(from.Get("prompt"));
  request.max_tokens = number<size_t>(from, "maxTokens");
  request.sampling = sampling_from(from.Get("sampling").As<Napi::Object>());
  request.top_logprobs = number<int>(from, "topLogprobs");
  if (from.Get("grammar").IsExternal()) request.grammar = grammar_of(from.Get("grammar"));
  request.replayed = number<size_t>(from, "replayed");
  request.checkpoints = list(from.Get("checkpoints"), [](const Napi::Value& at) {
    return size_t{at.As<Napi::Number>().Uint32Value()};
  });
  request.stable_prefix = number<size_t>(from, "stablePrefix");
  request.stable_prefix_is_stored = flag(from, "stablePrefixIsStored");
  request.draft_hints = elements<Token>(from.Get("draftHints"));
  return request;
}

Napi::Object js_tally(Napi::Env env, const Tally& tally) {
  Napi::Object out = Napi::Object::New(env);
  out["cached"] = double(tally.cached);
  out["diverged"] = double(tally.diverged);
  out["forced"] = double(tally.forced);
  out["drafted"] = double(tally.drafted);
  out["accepted"] = double(tally.accepted);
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

Napi::Object js_update(Napi::Env env, const Update& update) {
  static constexpr const char* kFinishNames[] = {"stop", "length", "cancelled", "error"};
  Napi::Object out = Napi::Object::New(env);
  out["id"] = update.id;
  out["tokens"] = js_array(env, update.tokens, [&](Token token) { return Napi::Number::New(env, token); });
  if (!update.logprobs.empty()) {
    out["logprobs"] =
        js_array(env, update.logprobs, [&](const Logprobs& item) { return js_logprobs(env, item); });
  }
  if (update.wants_stored_prefix) out["wantsStoredPrefix"] = true;
  if (const auto& state = update.prefix_to_store) {
    out["prefixToStore"] = Napi::Buffer<uint8_t>::NewOrCopy(env, state->bytes.get(), state->size,
                                                            [state](Napi::Env, uint8_t*) {});
  }
  if (update.finish) {
    out["finish"] = kFinishNames[static_cast<int>(*update.finish)];
    out["error"] = update.error;
    out["tally"] = js_tally(env, update.tally);
  }
  return out;
}

Napi::Object js_model_facts(Napi::Env env, const Loaded& loaded) {
  const Model& model = loaded.model;
  std::vector<uint8_t> bytes;
  std::vector<uint32_t> offsets{0}, attributes;
  for (Token token = 0; token < loaded.vocabulary.size(); token++) {
    const std::string& piece = loaded.vocabulary.piece(token);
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
  const auto [opening, closing] = loaded.vocabulary.frame();
  out["opening"] = typed_array(env, opening);
  out["closing"] = typed_array(env, closing);
  out["infill"] =
      typed_array(env, Tokens{llama_vocab_fim_pre(model.vocab()), llama_vocab_fim_suf(model.vocab()),
                              llama_vocab_fim_mid(model.vocab())});
  out["contextTokens"] = model.context_tokens;
  out["poolTokens"] = model.pool_tokens;
  out["canRewind"] = model.rewind == Rewind::kAnywhere;
  out["gpuLayers"] = model.gpu_layers;
  const Footprint& footprint = model.footprint;
  out["kind"] = model.kind == ModelKind::kText     ? "text"
                : model.kind == ModelKind::kRerank ? "rerank"
                                                   : "embedding";
  out["parameters"] = double(footprint.parameters);
  out["quantization"] = llama_ftype_name(static_cast<llama_ftype>(footprint.file_type));
  out["memoryBytes"] = double(footprint.weight_bytes + footprint.cache_bytes_per_token * model.pool_tokens);
  return out;
}

// A model's life: load, start, requests, close.
class ModelHandle : public Napi::ObjectWrap<ModelHandle> {
 public:
  static Napi::Function define(Napi::Env env) {
    return DefineClass(
        env, "Model",
        {InstanceMethod<&ModelHandle::load>("load"), InstanceMethod<&ModelHandle::start>("start"),
         InstanceMethod<&ModelHandle::tokenize>("tokenize"), InstanceMethod<&ModelHandle::encode>("encode"),
         InstanceMethod<&ModelHandle::compile>("compile"), InstanceMethod<&ModelHandle::fit>("fit"),
         InstanceMethod<&ModelHandle::submit>("submit"), InstanceMethod<&ModelHandle::cancel>("cancel"),
         InstanceMethod<&ModelHandle::acknowledge>("acknowledge"),
         InstanceMethod<&ModelHandle::supply_prefix>("supplyPrefix"),
         InstanceMethod<&ModelHandle::keep_alive>("keepAlive"),
         InstanceMethod<&ModelHandle::current_load>("currentLoad"),
         InstanceMethod<&ModelHandle::close>("close")});
  }

  explicit ModelHandle(const Napi::CallbackInfo& info) : ObjectWrap(info) {}
  ~ModelHandle() override { shut_down(); }

 private:
  Napi::Value load(const Napi::CallbackInfo& info) {
    const auto from = info[0].As<Napi::Object>();
    const ModelOptions options{text(from, "path"),        number<int>(from, "context"),
                               number<int>(from, "pool"), number<int>(from, "threads"),
                               flag(from, "useGpu"),      number<uint64_t>(from, "hostBytes"),
                               flag(from, "describeOnly")};
    return in_background(
        info.Env(),
        [options, closed = closed_](const auto& report) {
          return std::make_shared<Loaded>(options, [&](float done) { return report(done), !*closed; });
        },
        [this, self = std::make_shared<Napi::ObjectReference>(Napi::Persistent(Value()))](
            Napi::Env env, std::shared_ptr<Loaded> loaded) {
          if (!*closed_) loaded_ = loaded;
          return js_model_facts(env, *loaded);
        },
        info[1]);
  }

  void start(const Napi::CallbackInfo& info) {
    if (engine_) throw Napi::Error::New(info.Env(), "the model has already started");
    const auto from = info[0].As<Napi::Object>();
    loaded()->vocabulary.reserve(elements<Token>(from.Get("reserved")));
    if (loaded_->model.kind != ModelKind::kText || !loaded_->model.context()) return;
    const std::string reuse = text(from, "reuse");
    const Levers levers{reuse == "shared" ? Reuse::kShared
                        : reuse == "own"  ? Reuse::kOwn
                                          : Reuse::kNone,
                        flag(from, "forcedTokens"), flag(from, "drafts"), number<size_t>(from, "ramBytes")};
    updates_ = Napi::ThreadSafeFunction::New(info.Env(), info[1].As<Napi::Function>(), "llamaloop", 0, 1);
    updates_.Unref(info.Env());
    // Hooks run in reverse order, so the thread is joined before Node destroys the function it calls.
    napi_add_env_cleanup_hook(info.Env(), on_teardown, this);
    engine_ = std::make_unique<Engine>(loaded_->model, loaded_->vocabulary, levers, [this](auto updates) {
      updates_.NonBlockingCall([updates = std::move(updates)](Napi::Env env, Napi::Function listener) {
        listener.Call({js_array(env, updates, [&](const Update& update) { return js_update(env, update); })});
      });
    });
  }

  Napi::Value tokenize(const Napi::CallbackInfo& info) {
    auto spans = list(info[0], [](const Napi::Value& span) {
      return span.IsNumber() ? Span(span.As<Napi::Number>().Int32Value()) : Span(text(span));
    });
    return in_background(
        info.Env(),
        [loaded = loaded(), spans = std::move(spans)](const auto&) {
          return loaded->vocabulary.tokenize(spans);
        },
        typed_array<Token>);
  }

  Napi::Value encode(const Napi::CallbackInfo& info) {
    return in_background(
        info.Env(),
        [loaded = loaded(), inputs = list(info[0], elements<Token>)](const auto&) {
          return loaded->encoder.encode(inputs);
        },
        [](Napi::Env env, const auto& outputs) {
          return js_array(env, outputs,
                          [&](const std::vector<float>& output) { return typed_array(env, output); });
        });
  }

  Napi::Value compile(const Napi::CallbackInfo& info) {
    return in_background(
        info.Env(),
        [loaded = loaded(), lark = text(info[0])](const auto&) {
          return std::make_shared<const Constraint>(loaded->compiler.compile(lark));
        },
        [](Napi::Env env, Grammar grammar) {
          return Napi::External<Grammar>::New(env, new Grammar(std::move(grammar)),
                                              [](Napi::Env, Grammar* owned) { delete owned; });
        });
  }

  Napi::Value fit(const Napi::CallbackInfo& info) {
    loaded();
    Constraint constraint = grammar_of(info[0])->clone();
    for (const Token token : elements<Token>(info[1])) {
      if (constraint.must_end() || constraint.valid_prefix({token}) == 0)
        return Napi::String::New(Env(), "none");
      constraint.consume(&token, 1);
    }
    return Napi::String::New(Env(), constraint.may_end() ? "whole" : "prefix");
  }

  void submit(const Napi::CallbackInfo& info) {
    if (!engine_) throw Napi::Error::New(Env(), "the model is not running");
    engine_->post([request = request_from(info[0].As<Napi::Object>())](Stepper& stepper) mutable {
      stepper.submit(std::move(request));
    });
  }

  // Commands for a request are harmless after it has ended, and so after the model has closed.
  template <class Command>
  void post_for_request(const Napi::Value& request, Command command) {
    const RequestId id = request.As<Napi::Number>().Uint32Value();
    if (engine_) engine_->post([=](Stepper& stepper) { command(stepper, id); });
  }

  void cancel(const Napi::CallbackInfo& info) {
    post_for_request(info[0], [](Stepper& stepper, RequestId id) { stepper.cancel(id); });
  }

  void acknowledge(const Napi::CallbackInfo& info) {
    const size_t read = info[1].As<Napi::Number>().Uint32Value();
    post_for_request(info[0], [read](Stepper& stepper, RequestId id) { stepper.acknowledge(id, read); });
  }

  // Takes the bytes off the event loop: they can be gigabytes. The caller leaves them alone meanwhile.
  Napi::Value supply_prefix(const Napi::CallbackInfo& info) {
    const auto bytes = info[1].As<Napi::Uint8Array>();
    const auto pinned = std::make_shared<Napi::ObjectReference>(Napi::Persistent(Napi::Object(bytes)));
    const auto self = std::make_shared<Napi::ObjectReference>(Napi::Persistent(Value()));
    return in_background(
        info.Env(),
        [data = bytes.Data(), size = bytes.ElementLength()](const auto&) {
          const auto state = size > 0 ? std::make_shared<State>(size) : nullptr;
          if (state) std::memcpy(state->bytes.get(), data, size);
          return state;
        },
        [this, pinned, self, id = info[0].As<Napi::Number>().Uint32Value()](Napi::Env env, auto state) {
          if (engine_) engine_->post([=](Stepper& stepper) { stepper.supply_prefix(id, state); });
          return env.Undefined();
        });
  }

  void keep_alive(const Napi::CallbackInfo& info) {
    if (engine_) info[0].ToBoolean() ? updates_.Ref(info.Env()) : updates_.Unref(info.Env());
  }

  Napi::Value current_load(const Napi::CallbackInfo& info) {
    const Load load = engine_ ? engine_->load() : Load{};
    Napi::Object out = Napi::Object::New(info.Env());
    out["running"] = double(load.running);
    out["waiting"] = double(load.waiting);
    out["cachedTokens"] = double(load.cached_tokens);
    out["ramBytes"] = double(load.ram_bytes);
    return out;
  }

  void close(const Napi::CallbackInfo&) { shut_down(); }

  static void on_teardown(void* self) { static_cast<ModelHandle*>(self)->shut_down(); }

  // Cancels, joins, then frees. It blocks for what is left of the current step.
  void shut_down() {
    *closed_ = true;
    if (engine_) {
      engine_.reset();
      napi_remove_env_cleanup_hook(Env(), on_teardown, this);
      updates_.Release();
    }
    loaded_.reset();
  }

  const std::shared_ptr<Loaded>& loaded() const {
    if (!loaded_) throw Napi::Error::New(Env(), "the model is not loaded");
    return loaded_;
  }

  std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<Loaded> loaded_;
  Napi::ThreadSafeFunction updates_;
  std::unique_ptr<Engine> engine_;
};

Napi::Value js_start_runtime(const Napi::CallbackInfo& info) {
  return in_background(
      info.Env(),
      [folder = text(info[0]), use_kernels = info[1].ToBoolean().Value()](const auto&) {
        return start_runtime(folder, use_kernels);
      },
      [](Napi::Env env, const Runtime& runtime) {
        Napi::Object out = Napi::Object::New(env);
        out["llamaCpp"] = llama_version();
        out["cpu"] = runtime.cpu;
        out["kernels"] = runtime.kernels;
        out["gpus"] = js_strings(env, runtime.gpus);
        out["gpuFailures"] = js_strings(env, runtime.gpu_failures);
        return out;
      });
}

MetadataValue metadata_value(const Napi::Value& value) {
  if (value.IsBoolean()) return value.As<Napi::Boolean>().Value();
  if (value.IsNumber()) return value.As<Napi::Number>().Uint32Value();
  if (value.IsString()) return text(value);
  if (value.IsArray()) return list(value, [](const Napi::Value& item) { return text(item); });
  if (!value.IsTypedArray()) return number<float>(value.As<Napi::Object>(), "float");
  if (value.As<Napi::TypedArray>().TypedArrayType() == napi_float32_array) return elements<float>(value);
  return elements<int32_t>(value);
}

Napi::Value js_write_gguf(const Napi::CallbackInfo& info) {
  auto metadata = list(info[1], [](const Napi::Value& entry) {
    const auto pair = entry.As<Napi::Array>();
    return std::pair(text(pair.Get(0u)), metadata_value(pair.Get(1u)));
  });
  auto tensors = list(info[2], [](const Napi::Value& entry) {
    const auto from = entry.As<Napi::Object>();
    return SourceTensor{
        text(from, "name"),
        list(from.Get("shape"), [](const Napi::Value& n) { return n.As<Napi::Number>().Int64Value(); }),
        text(from, "type"),
        text(from, "file"),
        number<uint64_t>(from, "offset"),
        number<int64_t>(from, "rotaryHeads")};
  });
  return in_background(
      info.Env(),
      [path = text(info[0]), metadata = std::move(metadata), tensors = std::move(tensors)](
          const auto& report) { return write_gguf(path, metadata, tensors, report), true; },
      nothing, info[3]);
}

Napi::Value js_quantize(const Napi::CallbackInfo& info) {
  return in_background(
      info.Env(),
      [from = text(info[0]), to = text(info[1]), name = text(info[2]),
       threads = info[3].As<Napi::Number>().Int32Value()](const auto&) {
        return quantize_gguf(from, to, name, threads), true;
      },
      nothing);
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports["startRuntime"] = Napi::Function::New(env, js_start_runtime);
  exports["Model"] = ModelHandle::define(env);
  exports["writeGguf"] = Napi::Function::New(env, js_write_gguf);
  exports["quantize"] = Napi::Function::New(env, js_quantize);
  exports["quantizations"] = js_strings(env, quantization_names());
  return exports;
}

}  // namespace

NODE_API_MODULE(llamaloop, initialize)

}  // namespace llamaloop
