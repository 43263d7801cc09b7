#include <atomic>
#include <mutex>
#include <utility>

#include "addon/background.h"
#include "addon/exports.h"
#include "addon/messages.h"
#include "addon/values.h"
#include "engine/encoder.h"
#include "engine/engine.h"

namespace llamaloop {
namespace {

// Shared with background tasks, so that closing a model never frees what one of them is reading.
struct Loaded {
  Loaded(const ModelOptions& options, const std::string& projector_path,
         std::function<bool(float)> on_progress)
      : model(options, std::move(on_progress)),
        vocabulary(model.vocab()),
        compiler(vocabulary),
        encoder(model, vocabulary),
        projector(projector_path.empty() ? nullptr : std::make_unique<Projector>(model, projector_path)) {}
  Model model;
  Vocabulary vocabulary;
  GrammarCompiler compiler;
  Encoder encoder;
  std::unique_ptr<Projector> projector;
};

// What is left of a closed model. Whoever calls `free` first does the work, and the others wait for it.
struct Remains {
  void free() {
    const std::lock_guard lock(mutex);
    engine.reset();  // cancels, and waits for what is left of the current step
    loaded.reset();
  }
  std::mutex mutex;
  std::shared_ptr<Loaded> loaded;
  std::unique_ptr<Engine> engine;
};

// Keeps an object from the garbage collector while a task runs.
std::shared_ptr<Napi::ObjectReference> pin(Napi::Object object) {
  return std::make_shared<Napi::ObjectReference>(Napi::Persistent(object));
}

// A model's life: load, start, requests, close.
class ModelHandle : public Napi::ObjectWrap<ModelHandle> {
 public:
  static Napi::Function define(Napi::Env env) {
    return DefineClass(
        env, "Model",
        {InstanceMethod<&ModelHandle::load>("load"), InstanceMethod<&ModelHandle::start>("start"),
         InstanceMethod<&ModelHandle::tokenize>("tokenize"), InstanceMethod<&ModelHandle::encode>("encode"),
         InstanceMethod<&ModelHandle::lay_out>("layOut"), InstanceMethod<&ModelHandle::compile>("compile"),
         InstanceMethod<&ModelHandle::fit>("fit"), InstanceMethod<&ModelHandle::submit>("submit"),
         InstanceMethod<&ModelHandle::cancel>("cancel"),
         InstanceMethod<&ModelHandle::acknowledge>("acknowledge"),
         InstanceMethod<&ModelHandle::keep_alive>("keepAlive"),
         InstanceMethod<&ModelHandle::current_load>("currentLoad"),
         InstanceMethod<&ModelHandle::close>("close"), InstanceMethod<&ModelHandle::close_now>("closeNow")});
  }

  explicit ModelHandle(const Napi::CallbackInfo& info) : ObjectWrap(info) {}
  ~ModelHandle() override { shut_down(); }

 private:
  Napi::Value load(const Napi::CallbackInfo& info) {
    const auto from = info[0].As<Napi::Object>();
    const ModelOptions options{
        text(from, "path"),
        number<int>(from, "context"),
        number<int>(from, "pool"),
        number<int>(from, "threads"),
        flag(from, "useGpu"),
        number<uint64_t>(from, "hostBytes"),
        flag(from, "describeOnly"),
        text(from, "draftPath"),
        flag(from, "useHead"),
        list(from.Get("adapterPaths"), [](const Napi::Value& path) { return text(path); })};
    return in_background(
        info.Env(),
        [options, projector = text(from, "projectorPath"), closed = closed_](const auto& report) {
          return std::make_shared<Loaded>(options, projector,
                                          [&](float done) { return report(done), !*closed; });
        },
        [this, self = pin(Value())](Napi::Env env, std::shared_ptr<Loaded> loaded) {
          if (!*closed_) loaded_ = loaded;
          return js_model_facts(env, loaded->model, loaded->vocabulary);
        },
        info[1]);
  }

  void start(const Napi::CallbackInfo& info) {
    if (engine_) throw Napi::Error::New(info.Env(), "the model has already started");
    const auto from = info[0].As<Napi::Object>();
    loaded()->vocabulary.reserve(elements<Token>(from.Get("reserved")));
    if (loaded_->model.kind != ModelKind::kText || !loaded_->model.context()) return;
    const std::string reuse = text(from, "reuse");
    const auto report_disk_failure = [this](const std::string& reason) {
      updates_.NonBlockingCall([reason](Napi::Env env, Napi::Function listener) {
        listener.Call({Napi::Array::New(env), Napi::String::New(env, reason)});
      });
    };
    const Levers levers{reuse == "shared" ? Reuse::kShared
                        : reuse == "own"  ? Reuse::kOwn
                                          : Reuse::kNone,
                        flag(from, "forcedTokens"),
                        flag(from, "drafts"),
                        number<size_t>(from, "ramBytes"),
                        {text(from, "diskFolder"), number<uint64_t>(from, "diskBytes"),
                         flag(from, "keepsConversations"), report_disk_failure}};
    updates_ = Napi::ThreadSafeFunction::New(info.Env(), info[1].As<Napi::Function>(), "llamaloop", 0, 1);
    updates_.Unref(info.Env());
    // Hooks run in reverse order, so the thread is joined before Node destroys the function it calls.
    napi_add_env_cleanup_hook(info.Env(), on_teardown, this);
    engine_ = std::make_unique<Engine>(
        loaded_->model, loaded_->vocabulary, levers,
        [this](auto updates) {
          updates_.NonBlockingCall([updates = std::move(updates)](Napi::Env env, Napi::Function listener) {
            listener.Call(
                {js_array(env, updates, [&](const Update& update) { return js_update(env, update); })});
          });
        },
        loaded_->projector.get());
  }

  // Gives the tokens, or as a string what is wrong with the image.
  Napi::Value lay_out(const Napi::CallbackInfo& info) {
    using Outcome = std::variant<Tokens, std::string>;
    if (!loaded()->projector) throw Napi::Error::New(Env(), "the model has no projector");
    return in_background(
        info.Env(),
        [loaded = loaded(), image = image_from(info[0].As<Napi::Object>())](const auto&) -> Outcome {
          try {
            return loaded->projector->lay_out(*image);
          } catch (const ImageError& error) {
            return error.what();
          }
        },
        [](Napi::Env env, const Outcome& outcome) -> Napi::Value {
          if (const Tokens* tokens = std::get_if<Tokens>(&outcome)) return typed_array(env, *tokens);
          return Napi::String::New(env, std::get<std::string>(outcome));
        });
  }

  Napi::Value tokenize(const Napi::CallbackInfo& info) {
    auto spans = list(info[0], [](const Napi::Value& span) {
      return span.IsNumber() ? Span(span.As<Napi::Number>().Int32Value()) : Span(text(span));
    });
    return in_background(
        info.Env(),
        [loaded = loaded(), spans = std::move(spans), continues = info[1].ToBoolean().Value()](const auto&) {
          return loaded->vocabulary.tokenize(spans, continues);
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
    return in_background(
        info.Env(),
        [loaded = loaded(), grammar = grammar_of(info[0]),
         tokens = elements<Token>(info[1])](const auto&) -> const char* {
          Constraint constraint = grammar->clone();
          for (const Token token : tokens) {
            if (constraint.must_end() || constraint.valid_prefix({token}) == 0) return "none";
            constraint.consume(&token, 1);
          }
          return constraint.may_end() ? "whole" : "prefix";
        },
        [](Napi::Env env, const char* fit) { return Napi::String::New(env, fit); });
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

  Napi::Value close(const Napi::CallbackInfo& info) {
    return in_background(
        info.Env(), [remains = retire()](const auto&) { return remains->free(), true; },
        [this, self = pin(Value())](Napi::Env env, bool) { return shut_down(), env.Undefined(); });
  }

  void close_now(const Napi::CallbackInfo&) { shut_down(); }

  static void on_teardown(void* self) { static_cast<ModelHandle*>(self)->shut_down(); }

  std::shared_ptr<Remains> retire() {
    if (!closed_->exchange(true)) {
      remains_ = std::make_shared<Remains>();
      remains_->loaded = std::move(loaded_);
      remains_->engine = std::move(engine_);
    }
    return remains_;
  }

  void shut_down() {
    retire()->free();
    if (!updates_) return;
    napi_remove_env_cleanup_hook(Env(), on_teardown, this);
    std::exchange(updates_, {}).Release();
  }

  const std::shared_ptr<Loaded>& loaded() const {
    if (!loaded_) throw Napi::Error::New(Env(), "the model is not loaded");
    return loaded_;
  }

  std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<Loaded> loaded_;
  std::shared_ptr<Remains> remains_;
  Napi::ThreadSafeFunction updates_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace

void export_model(Napi::Env env, Napi::Object exports) { exports["Model"] = ModelHandle::define(env); }

}  // namespace llamaloop
