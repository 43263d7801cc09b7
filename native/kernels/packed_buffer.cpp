#include "packed_buffer.h"

#include <cstring>
#include <future>
#include <new>

#include "pages.h"
#include "panels.h"

namespace llamaloop::kernels {
namespace {

constexpr std::align_val_t kHugePage{2 << 20};
constexpr int kTallestPanel = 32;
constexpr size_t kLeastSharedBytes = 2 << 20;

size_t panel_rows(ggml_backend_buffer_type_t type) {
  return static_cast<const InstructionSet*>(type->context)->panel_rows;
}

size_t stored_size(ggml_backend_buffer_type_t type, const ggml_tensor* tensor) {
  if (!is_packable(tensor)) return ggml_nbytes(tensor);
  const size_t rows = panel_rows(type);
  return (ggml_nrows(tensor) + rows - 1) / rows * rows * tensor->nb[1];
}

// Half of the time goes to the system's clearing of new pages, so a large matrix takes a second thread. It is
// not OpenMP's: a pool on the loading thread would linger, and stop the computing pool from spinning.
void pack(const Panels& panels, const char* plain, size_t offset, size_t size) {
  if (offset > 0 || size < kLeastSharedBytes) return panels.write(plain, offset, size);
  const size_t half = size / panels.panel_bytes() / 2 * panels.panel_bytes();
  std::future<void> first = std::async([&] { panels.write(plain, 0, half); });
  panels.write(plain + half, half, size - half);
  first.get();
}

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, size_t offset,
                size_t size) {
  if (tensor->view_src) return set_tensor(buffer, tensor->view_src, data, offset + tensor->view_offs, size);
  if (is_packable(tensor)) {
    pack(Panels(tensor, panel_rows(buffer->buft)), static_cast<const char*>(data), offset, size);
  } else {
    std::memcpy(static_cast<char*>(tensor->data) + offset, data, size);
  }
  release_mapped_pages(data, size);
}

void get_tensor(ggml_backend_buffer_t buffer, const ggml_tensor* tensor, void* data, size_t offset,
                size_t size) {
  if (tensor->view_src) return get_tensor(buffer, tensor->view_src, data, offset + tensor->view_offs, size);
  if (is_packable(tensor)) {
    Panels(tensor, panel_rows(buffer->buft)).read(static_cast<char*>(data), offset, size);
  } else {
    std::memcpy(data, static_cast<const char*>(tensor->data) + offset, size);
  }
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
  void* memory = operator new(size, kHugePage, std::nothrow);
  if (!memory) return nullptr;
  prefer_huge_pages(memory, size);
  ggml_backend_buffer_i methods{};
  methods.free_buffer = [](ggml_backend_buffer_t buffer) { operator delete(buffer->context, kHugePage); };
  methods.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
  methods.init_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
    if (is_packable(tensor) && tensor->ne[1] % panel_rows(buffer->buft) != 0) {
      const size_t panel = panel_rows(buffer->buft) * tensor->nb[1];
      std::memset(static_cast<char*>(tensor->data) + stored_size(buffer->buft, tensor) - panel, 0, panel);
    }
    return GGML_STATUS_SUCCESS;
  };
  methods.set_tensor = set_tensor;
  methods.get_tensor = get_tensor;
  methods.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
    std::memset(buffer->context, value, buffer->size);
  };
  return ggml_backend_buffer_init(type, methods, memory, size);
}

}  // namespace

bool is_packable(const ggml_tensor* tensor) {
  // Each expert of a stack must start a panel.
  const bool is_stack = tensor->ne[3] == 1 && tensor->ne[1] % kTallestPanel == 0;
  return layout_of(tensor->type) && !tensor->view_src && (ggml_is_matrix(tensor) || is_stack) &&
         ggml_is_contiguous(tensor) && !ggml_is_empty(tensor);
}

ggml_backend_buffer_type packed_buffer_type(ggml_backend_dev_t device, const InstructionSet& set) {
  ggml_backend_buffer_type_i methods{};
  methods.get_name = [](ggml_backend_buffer_type_t) { return "CPU_PACKED"; };
  methods.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{64}; };
  methods.get_alloc_size = stored_size;
  methods.alloc_buffer = allocate;
  return {methods, device, const_cast<InstructionSet*>(&set)};
}

}  // namespace llamaloop::kernels
