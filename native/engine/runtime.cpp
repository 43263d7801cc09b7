#include "engine/runtime.h"

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <regex>
#include <stdexcept>
#include <utility>

#include "ggml-backend.h"
#include "kernels/kernels.h"
#include "kernels/lazy_buffer.h"
#include "llama.h"
#include "mtmd.h"

namespace llamaloop {
namespace {

thread_local std::string logged_error;
thread_local std::string* transcript = nullptr;

void on_log(ggml_log_level level, const char* text, void*) {
  static const bool echo = std::getenv("LLAMALOOP_NATIVE_LOG") != nullptr;
  if (echo) std::fputs(text, stderr);
  if (transcript) *transcript += text;
  if (level == GGML_LOG_LEVEL_ERROR && logged_error.empty()) logged_error = text;
}

// Loading a whole folder hides failures; loading one library logs the reason.
void explain_missing_gpus(const std::string& folder, Runtime& runtime) {
  for (const auto& file : std::filesystem::directory_iterator(std::filesystem::u8path(folder))) {
    const std::string name = file.path().filename().u8string();
    std::smatch match;
    if (!std::regex_search(name, match, std::regex("ggml-(cuda|vulkan|metal)"))) continue;
    take_logged_error();
    ggml_backend_reg_t backend = ggml_backend_reg_by_name(match[1] == "metal" ? "MTL" : match.str(1).c_str());
    if (!backend) backend = ggml_backend_load(file.path().u8string().c_str());
    runtime.gpu_failures.push_back(match.str(1) + ": " + (backend ? "no device found" : take_logged_error()));
  }
}

Runtime load_backends(const std::string& folder, bool use_kernels, bool gpus_unused) {
  llama_log_set(on_log, nullptr);
  mtmd_log_set(on_log, nullptr);
  std::string log;
  transcript = &log;
  ggml_backend_load_all_from_path(folder.c_str());
  transcript = nullptr;
  if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
    throw std::runtime_error("no CPU back end could be loaded from " + folder);
  }
  llama_backend_init();
  kernels::map_cpu_buffers_lazily();

  Runtime runtime;
  std::smatch variant;
  runtime.cpu = std::regex_search(log, variant, std::regex("ggml-cpu-([\\w.]+)\\.(so|dll|dylib)"))
                    ? variant.str(1)
                    : "generic";
  for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
    ggml_backend_dev_t device = ggml_backend_dev_get(i);
    const auto type = ggml_backend_dev_type(device);
    if (type != GGML_BACKEND_DEVICE_TYPE_GPU && type != GGML_BACKEND_DEVICE_TYPE_IGPU) continue;
    runtime.gpus.push_back(std::string(ggml_backend_dev_name(device)) + " " +
                           ggml_backend_dev_description(device));
  }
  if (runtime.gpus.empty()) explain_missing_gpus(folder, runtime);
  if (use_kernels) kernels::install(gpus_unused);
  runtime.kernels = kernels::instruction_set();
  return runtime;
}

}  // namespace

const Runtime& start_runtime(const std::string& folder, bool use_kernels, bool gpus_unused) {
  static const Runtime runtime = load_backends(folder, use_kernels, gpus_unused);
  return runtime;
}

std::string take_logged_error() {
  std::string error = std::exchange(logged_error, {});
  error = std::regex_replace(error, std::regex("^\\w+: (error loading model: )?|\\s+$"), "");
  return error.empty() ? "llama.cpp gave no reason" : error;
}

}  // namespace llamaloop
