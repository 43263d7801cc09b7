#include "lazy_buffer.h"

#ifndef _WIN32
#include <sys/mman.h>

#include <cstring>

#include "ggml-backend-impl.h"
#include "pages.h"
#endif

namespace llamaloop::kernels {

#ifndef _WIN32
namespace {

constexpr size_t kLeastLazyBytes = 1 << 20;

// `at` is null, or the start of an earlier mapping of this size, which it replaces.
void* map_zeroes(void* at, size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* memory = mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  prefer_huge_pages(memory, size);
  return memory;
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
  if (value != 0 || !map_zeroes(buffer->context, buffer->size))
    std::memset(buffer->context, value, buffer->size);
}

}  // namespace

void map_cpu_buffers_lazily() {
  static const auto allocate_plainly = ggml_backend_cpu_buffer_type()->iface.alloc_buffer;
  ggml_backend_cpu_buffer_type()->iface.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) {
    void* memory = size < kLeastLazyBytes ? nullptr : map_zeroes(nullptr, size);
    if (!memory) return allocate_plainly(type, size);
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(memory, size);
    buffer->buft = type;
    buffer->iface.clear = clear;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t own) { munmap(own->context, own->size); };
    return buffer;
  };
}
#else
void map_cpu_buffers_lazily() {}
#endif

}  // namespace llamaloop::kernels
