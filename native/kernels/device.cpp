#include "device.h"

#include <cstring>
#include <new>

#include "packed_buffer.h"
#include "rounded_cache.h"
#include "support.h"
#include "weight_copies.h"

namespace llamaloop::kernels {
namespace {

constexpr const char* kName = "llamaloop";

struct Backend {
  ggml_backend handle;
  const InstructionSet& set;
  Workspace workspace;
  WeightCopies copies;
};

Backend& backend_of(ggml_backend_t handle) { return *static_cast<Backend*>(handle->context); }

ggml_status compute(ggml_backend_t handle, ggml_cgraph* graph) try {
  Backend& backend = backend_of(handle);
  if (Device::projector_threads > 0) backend.workspace.threads = Device::projector_threads;
  for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
    ggml_tensor* node = ggml_graph_node(graph, i);
    if (ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
    if (node->op == GGML_OP_SET_ROWS && !is_safe_write(graph, i)) return GGML_STATUS_FAILED;
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) {
      backend.copies.multiply(node, backend.set, backend.workspace);
    } else if (node->op == GGML_OP_FLASH_ATTN_EXT) {
      backend.set.attend(node, claim_cache(graph, i), backend.workspace);
    } else {
      backend.set.compute_layer(node, backend.workspace);
    }
  }
  return GGML_STATUS_SUCCESS;
} catch (const std::bad_alloc&) {
  return GGML_STATUS_ALLOC_FAILED;
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const InstructionSet& set,
                           ggml_backend_buffer_type_t packed) {
  static ggml_guid guid = {'l', 'l', 'a', 'm', 'a', 'l', 'o', 'o', 'p'};
  auto* backend = new Backend{{&guid, {}, device, nullptr}, set, {}, WeightCopies(packed)};
  backend->handle.context = backend;
  backend->handle.iface.get_name = [](ggml_backend_t) { return kName; };
  backend->handle.iface.free = [](ggml_backend_t handle) { delete &backend_of(handle); };
  backend->handle.iface.graph_compute = compute;
  return &backend->handle;
}

void set_threads(ggml_backend_t handle, int threads) {
  backend_of(handle).workspace.threads = threads > 0 ? threads : GGML_DEFAULT_N_THREADS;
}

}  // namespace

thread_local int Device::projector_threads = 0;

Device::Device(const InstructionSet& set, bool packs_weights)
    : set_(set),
      packs_weights_(packs_weights),
      for_weights_(describe()),
      for_activations_(describe()),
      for_projectors_(describe()),
      packed_(packed_buffer_type(&for_weights_, set)) {
  if (packs_weights) {
    for_weights_.iface.get_buffer_type = [](ggml_backend_dev_t device) { return &of(device).packed_; };
  }
  registration_.api_version = GGML_BACKEND_API_VERSION;
  registration_.context = &for_weights_;
  registration_.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registration_.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  registration_.iface.get_device = [](ggml_backend_reg_t registration, size_t) {
    return static_cast<ggml_backend_dev_t>(registration->context);
  };
  registration_.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) {
    return std::strcmp(name, "ggml_backend_set_n_threads") == 0 ? reinterpret_cast<void*>(set_threads)
                                                                : nullptr;
  };
}

Device& Device::of(ggml_backend_dev_t device) { return *static_cast<Device*>(device->context); }

ggml_backend_device Device::describe() {
  ggml_backend_device_i methods{};
  methods.get_name = [](ggml_backend_dev_t) { return kName; };
  methods.get_description = [](ggml_backend_dev_t device) { return of(device).set_.name; };
  methods.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
  methods.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  methods.get_props = [](ggml_backend_dev_t device, ggml_backend_dev_props* props) {
    *props = {};
    props->name = ggml_backend_dev_name(device);
    props->description = ggml_backend_dev_description(device);
    props->type = ggml_backend_dev_type(device);
  };
  methods.init_backend = [](ggml_backend_dev_t device, const char*) {
    Device& own = of(device);
    return new_backend(device == &own.for_projectors_ ? device : &own.for_activations_, own.set_,
                       &own.packed_);
  };
  // Sharing the CPU's buffer type lets the scheduler move work here without copying anything.
  methods.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
  methods.supports_op = [](ggml_backend_dev_t device, const ggml_tensor* node) {
    return of(device).supports(node, device == &of(device).for_projectors_);
  };
  methods.supports_buft = [](ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == &of(device).packed_ || ggml_backend_buft_is_host(type);
  };
  return {methods, &registration_, this};
}

bool Device::supports(const ggml_tensor* node, bool is_projector) const {
  switch (node->op) {
    // The scheduler aborts unless some back end accepts each packed weight, and each view of one.
    case GGML_OP_NONE:
    case GGML_OP_VIEW:
    case GGML_OP_RESHAPE:
    case GGML_OP_PERMUTE:
    case GGML_OP_TRANSPOSE: return true;
    case GGML_OP_MUL_MAT:
    case GGML_OP_MUL_MAT_ID: {
      const ggml_tensor* weights = node->src[0];
      if (!packs_weights_ || !weights->buffer) return false;
      const bool is_packed = weights->buffer->buft == &packed_,
                 is_loaded =
                     ggml_backend_buffer_is_host(weights->buffer) &&
                     ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
      // Floats in the packed buffer are an adapter's. Without data, llama.cpp is asking where to put a
      // model's.
      if (is_float_product(node))
        return is_packed ? weights->data != nullptr : is_loaded && weights->ne[0] % kFloatColumns == 0;
      return (is_packed || (is_projector && is_loaded)) && is_packed_product(node);
    }
    case GGML_OP_FLASH_ATTN_EXT: return is_plain_attention(node);
    default: return is_known_layer(node);
  }
}

}  // namespace llamaloop::kernels
