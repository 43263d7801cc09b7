// What crosses between JavaScript and the engine, in the shapes of lib/engine/addon.ts.
#pragma once

#include <napi.h>

#include "engine/constraint.h"
#include "engine/model.h"
#include "engine/request.h"
#include "engine/vocabulary.h"

namespace llamaloop {

// Usable only through the model that compiled it, which keeps its tokenizer alive.
using Grammar = std::shared_ptr<const Constraint>;

Grammar grammar_of(const Napi::Value& value);
std::shared_ptr<const Image> image_from(const Napi::Object& from);
Request request_from(const Napi::Object& from);
Napi::Object js_update(Napi::Env env, const Update& update);
Napi::Object js_model_facts(Napi::Env env, const Model& model, const Vocabulary& vocabulary);

}  // namespace llamaloop
