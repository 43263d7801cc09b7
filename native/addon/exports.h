// Only this folder knows Node-API. lib/engine/addon.ts describes its surface and checks what goes
// into it; the guards here and below only keep mistakes from crashing the process.
#pragma once

#include <napi.h>

namespace llamaloop {

void export_model(Napi::Env env, Napi::Object exports);
void export_importer(Napi::Env env, Napi::Object exports);

}  // namespace llamaloop
