#include "packed_buffer.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <future>
#include <new>
#include <vector>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "block_layout.h"
#include "pages.h"

namespace llamaloop::kernels {
namespace {

constexpr std::align_val_t kHugePage{2 << 20};
constexpr size_t kLeastSharedBytes = 2 << 20;

const BlockLayout* layout_of(const ggml_tensor* tensor) {
  for (const BlockLayout& layout : kBlockLayouts) {
    if (layout.type == tensor->type) return &layout;
  }
  return nullptr;
}

size_t panel_rows(ggml_backend_buffer_type_t type) {
  return static_cast<const InstructionSet*>(type->context)->panel_rows;
}

uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}

enum class Direction { kPack, kUnpack };

// Transposes Q5_0's fifth bits, as an 8 by 4 matrix: each exchange swaps two digits of a bit's index.
template <Direction kDirection>
void transpose_bits(char* at) {
  constexpr struct {
    uint32_t mask;
    int distance;
  } kExchanges[] = {{0x22222222, 1}, {0x0a0a0a0a, 3}, {0x00cc00cc, 6}, {0x0000f0f0, 12}};
  uint32_t word;
  std::memcpy(&word, at, sizeof word);
  for (int i = 0; i < 4; ++i) {
    const auto& exchange = kExchanges[kDirection == Direction::kPack ? i : 3 - i];
    word = swap_bits(word, exchange.mask, exchange.distance);
  }
  std::memcpy(at, &word, sizeof word);
}

// Transposes four lines of four words.
void transpose_words(const char* from, size_t from_stride, char* to, size_t to_stride) {
#ifdef __SSE2__
  __m128 lines[4];
  for (int i = 0; i < 4; ++i) std::memcpy(&lines[i], from + i * from_stride, sizeof lines[i]);
  _MM_TRANSPOSE4_PS(lines[0], lines[1], lines[2], lines[3]);
  for (int i = 0; i < 4; ++i) std::memcpy(to + i * to_stride, &lines[i], sizeof lines[i]);
#else
  for (int i = 0; i < 16; ++i)
    std::memcpy(to + i / 4 * to_stride + i % 4 * 4, from + i % 4 * from_stride + i / 4 * 4, 4);
#endif
}

template <Direction kDirection>
void copy_bytes(char* plain, char* packed, size_t size) {
  kDirection == Direction::kPack ? std::memcpy(packed, plain, size) : std::memcpy(plain, packed, size);
}

// A packed tensor, addressed by the offsets of ggml's layout.
class Panels {
 public:
  explicit Panels(const ggml_tensor* tensor)
      : tensor_(tensor),
        layout_(*layout_of(tensor)),
        rows_(panel_rows(tensor->buffer->buft)),
        bytes_(rows_ * tensor->nb[1]) {}

  template <Direction kDirection>
  void copy(char* plain, size_t offset, size_t size) const {
    while (size > 0) {
      const size_t start = offset % bytes_, length = std::min(size, bytes_ - start);
      char* panel = static_cast<char*>(tensor_->data) + offset - start;
      if (length == bytes_) {
        copy_panel<kDirection>(plain, panel);
      } else {
        std::vector<char> whole(bytes_);
        copy_panel<Direction::kUnpack>(whole.data(), panel);
        if (kDirection == Direction::kUnpack) {
          std::memcpy(plain, &whole[start], length);
        } else {
          std::memcpy(&whole[start], plain, length);
          copy_panel<Direction::kPack>(whole.data(), panel);
        }
      }
      plain += length, offset += length, size -= length;
    }
  }

 private:
  template <Direction kDirection>
  void copy_panel(char* plain, char* packed) const {
    const BlockLayout layout = layout_;
    const size_t rows = rows_, block_bytes = tensor_->nb[0], row_bytes = tensor_->nb[1];
    for (size_t column = 0; column < row_bytes; column += block_bytes, packed += rows * block_bytes) {
      char* const words = plain + column + layout.words_at;
      for (size_t row = 0; row < rows; row += 4) {
        for (int next = 0; next < layout.words; next += 4) {
          const int word = std::min(next, layout.words - 4);  // the last four may overlap those before
          char *in_rows = words + row * row_bytes + 4 * word, *in_lanes = packed + 4 * (word * rows + row);
          if (kDirection == Direction::kPack) transpose_words(in_rows, row_bytes, in_lanes, 4 * rows);
          if (kDirection == Direction::kUnpack) transpose_words(in_lanes, 4 * rows, in_rows, row_bytes);
        }
      }
      for (int factor = 0; factor < layout.factors; ++factor) {
        char *in_rows = plain + column + layout.factors_at + 2 * factor,
             *in_lanes = packed + (4 * layout.words + 2 * factor) * rows;
        for (size_t row = 0; row < rows; ++row)
          copy_bytes<kDirection>(in_rows + row * row_bytes, in_lanes + 2 * row, 2);
      }
      for (size_t row = 0; layout.type == GGML_TYPE_Q5_0 && row < rows; ++row) {
        transpose_bits<kDirection>(kDirection == Direction::kPack ? packed + 4 * row
                                                                  : words + row * row_bytes);
      }
      // The hardware follows one stream better than a panel's many, so fetch the next panel in order.
#ifdef __SSE2__
      for (size_t i = 0; kDirection == Direction::kPack && i < rows * block_bytes; i += 64) {
        _mm_prefetch(plain + rows * (row_bytes + column) + i, _MM_HINT_T1);
      }
#endif
    }
  }

  const ggml_tensor* tensor_;
  const BlockLayout& layout_;
  const size_t rows_, bytes_;
};

template <Direction kDirection>
void transfer(const ggml_tensor* tensor, char* plain, size_t offset, size_t size) {
  if (tensor->view_src)
    return transfer<kDirection>(tensor->view_src, plain, offset + tensor->view_offs, size);
  if (is_packable(tensor)) return Panels(tensor).copy<kDirection>(plain, offset, size);
  copy_bytes<kDirection>(plain, static_cast<char*>(tensor->data) + offset, size);
}

size_t stored_size(ggml_backend_buffer_type_t type, const ggml_tensor* tensor) {
  if (!is_packable(tensor)) return ggml_nbytes(tensor);
  const size_t rows = panel_rows(type);
  return (tensor->ne[1] + rows - 1) / rows * rows * tensor->nb[1];
}

void write(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
  const auto pack = [&](size_t begin, size_t end) {
    transfer<Direction::kPack>(tensor, static_cast<char*>(const_cast<void*>(data)) + begin, offset + begin,
                               end - begin);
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
                          size_t size) {
    transfer<Direction::kUnpack>(tensor, static_cast<char*>(data), offset, size);
  };
  methods.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
    std::memset(buffer->context, value, buffer->size);
  };
  return ggml_backend_buffer_init(type, methods, memory, size);
}

}  // namespace

bool is_packable(const ggml_tensor* tensor) {
  return layout_of(tensor) && !tensor->view_src && ggml_is_matrix(tensor) && ggml_is_contiguous(tensor) &&
         !ggml_is_empty(tensor);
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
