#include "addon/background.h"
#include "addon/exports.h"
#include "addon/values.h"
#include "import/gguf_writer.h"

namespace llamaloop {
namespace {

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
        number_or<int64_t>(from, "rotaryHeads", 0),
        number_or<int64_t>(from, "part", 0),
        number_or<int64_t>(from, "parts", 1),
        flag(from, "asF32"),
        flag(from, "asQ8")};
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

}  // namespace

void export_importer(Napi::Env env, Napi::Object exports) {
  exports["writeGguf"] = Napi::Function::New(env, js_write_gguf);
  exports["quantize"] = Napi::Function::New(env, js_quantize);
  exports["quantizations"] = js_strings(env, quantization_names());
}

}  // namespace llamaloop
