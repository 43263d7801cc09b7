#include "kernels.h"

#include <atomic>
#include <mutex>

#include "device.h"
#include "instruction_set.h"

namespace llamaloop::kernels {
namespace {

std::atomic<Device*> installed{nullptr};

bool has_gpu() {
  return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
         ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU);
}

bool has_amx(ggml_backend_dev_t cpu) {
  const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = list ? list(cpu) : nullptr; type && *type; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "AMX") return true;
  }
  return false;
}

}  // namespace

void install(bool gpus_unused) {
  static std::once_flag once;
  std::call_once(once, [&] {
    const InstructionSet* best = *native_instruction_sets();
    const ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!best || !cpu || (has_gpu() && !gpus_unused)) return;
    // Never freed: ggml's registry, and models that outlive static destructors, point into it.
    auto* device = new Device(*best, /*packs_weights=*/!has_amx(cpu));
    ggml_backend_register(device->registration());
    installed = device;
  });
}

std::string_view instruction_set() {
  const Device* device = installed;
  return device ? device->instruction_set().name : "";
}

bool are_exact() {
  const Device* device = installed;
  return device && device->packs_weights();
}

ggml_backend_dev_t projector_device() {
  Device* device = installed;
  return device ? device->for_projectors() : nullptr;
}

void set_projector_threads(int threads) { Device::projector_threads = threads; }

void configure(llama_model_params& params) {
  // Packing straight from the mapped file is fastest, and leaves mapped whatever is not packed. Measuring
  // with `no_alloc` must not map, which llama.cpp asserts.
  if (installed && params.no_alloc) params.load_mode = LLAMA_LOAD_MODE_NONE;
}

void configure(llama_context_params& params) {
  // On `auto`, llama.cpp drops flash attention when it runs on another device than its layer.
  if (installed && params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_AUTO) {
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  }
}

}  // namespace llamaloop::kernels
