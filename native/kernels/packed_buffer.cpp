#include "packed_buffer.h"

#include <cstring>
#include <future>
#include <new>
#include <type_traits>

#include "pages.h"
#include "panels.h"

namespace llamaloop::kernels {
namespace {

constexpr std::align_val_t kHugePage{2 << 20};
constexpr size_t kLeastSharedBytes = 2 << 20;

size_t panel_rows(ggml_backend_buffer_type_t type) {
  return static_cast<const InstructionSet*>(type->context)->panel_rows;
}

// Follows a view to the tensor that owns the panels.
template <class Bytes>
void transfer(const ggml_tensor* tensor, Bytes* plain, size_t offset, size_t size) {
  if (tensor->view_src) return transfer(tensor->view_src, plain, offset + tensor->view_offs, size);
  char* const stored = static_cast<char*>(tensor->data);
  if constexpr (std::is_const_v<Bytes>) {
    if (is_packable(tensor))
      return Panels(tensor, panel_rows(tensor->buffer->buft)).write(plain, offset, size);
    std::memcpy(stored + offset, plain, size);
  } else {
    if (is_packable(tensor))
      return Panels(tensor, panel_rows(tensor->buffer->buft)).read(plain, offset, size);
    std::memcpy(plain, stored + offset, size);
  }
}

size_t stored_size(ggml_backend_buffer_type_t type, const ggml_tensor* tensor) {
  if (!is_packable(tensor)) return ggml_nbytes(tensor);
  const size_t rows = panel_rows(type);
  return (tensor->ne[1] + rows - 1) / rows * rows * tensor->nb[1];
}

void write(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
  const auto pack = [&](size_t begin, size_t end) {
    transfer(tensor, static_cast<const char*>(data) + begin, offset + begin, end - begin);
  };
  // Half of the time goes to the system's clearing of new pages. A second thread hides that. It is not
  // OpenMP's, because a pool on the loading thread would linger and stop the computing pool from spinning.
  if (is_packable(tensor) && offset == 0 && size >= kLeastSharedBytes) {
    const size_t panel = panel_rows(buffer->buft) * tensor->nb[1], half = size / panel / 2 * panel;
    std::future<void> first = std::async(pack, 0, half);
    pack(half, size);
    first.get();
  } else {
    pack(0, size);
  }
  release_mapped_pages(data, size);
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
  methods.set_tensor = write;
  methods.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset,
                          size_t size) { transfer(tensor, static_cast<char*>(data), offset, size); };
  methods.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
    std::memset(buffer->context, value, buffer->size);
  };
  return ggml_backend_buffer_init(type, methods, memory, size);
}

}  // namespace

bool is_packable(const ggml_tensor* tensor) {
  return layout_of(tensor->type) && !tensor->view_src && ggml_is_matrix(tensor) &&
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
