// JavaScript values to C++ ones, and back.
#pragma once

#include <napi.h>

#include <algorithm>
#include <string>
#include <vector>

namespace llamaloop {

template <class T>
T number(const Napi::Object& from, const char* key) {
  const Napi::Number value = from.Get(key).As<Napi::Number>();
  if constexpr (std::is_floating_point_v<T>) return static_cast<T>(value.DoubleValue());
  return static_cast<T>(value.Int64Value());
}

template <class T>
T number_or(const Napi::Object& from, const char* key, T otherwise) {
  return from.Get(key).IsUndefined() ? otherwise : number<T>(from, key);
}

inline std::string text(const Napi::Value& value) { return value.As<Napi::String>(); }
inline std::string text(const Napi::Object& from, const char* key) { return text(from.Get(key)); }
inline bool flag(const Napi::Object& from, const char* key) { return from.Get(key).ToBoolean(); }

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

inline Napi::Array js_strings(Napi::Env env, const std::vector<std::string>& texts) {
  return js_array(env, texts, [&](const std::string& item) { return Napi::String::New(env, item); });
}

}  // namespace llamaloop
