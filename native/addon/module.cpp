#include "addon/background.h"
#include "addon/exports.h"
#include "addon/values.h"
#include "engine/image/projector.h"
#include "engine/runtime.h"
#include "llama.h"

namespace llamaloop {
namespace {

Napi::Value js_start_runtime(const Napi::CallbackInfo& info) {
  return in_background(
      info.Env(),
      [folder = text(info[0]), use_kernels = info[1].ToBoolean().Value(),
       gpus_unused = info[2].ToBoolean().Value()](const auto&) {
        return start_runtime(folder, use_kernels, gpus_unused);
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

Napi::Value js_encodes_images(const Napi::CallbackInfo& info) {
  return in_background(
      info.Env(), [path = text(info[0])](const auto&) { return encodes_images(path); },
      [](Napi::Env env, bool encodes) { return Napi::Boolean::New(env, encodes); });
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports["startRuntime"] = Napi::Function::New(env, js_start_runtime);
  exports["encodesImages"] = Napi::Function::New(env, js_encodes_images);
  export_model(env, exports);
  export_importer(env, exports);
  return exports;
}

}  // namespace

NODE_API_MODULE(llamaloop, initialize)

}  // namespace llamaloop
