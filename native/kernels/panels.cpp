#include "panels.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace llamaloop::kernels {
namespace {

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

void copy_factor(char* to, const char* from, int size) {
  size == 2 ? std::memcpy(to, from, 2) : std::memcpy(to, from, 1);
}

void prefetch([[maybe_unused]] const char* memory, [[maybe_unused]] size_t size) {
#ifdef __SSE2__
  for (size_t i = 0; i < size; i += 64) _mm_prefetch(memory + i, _MM_HINT_T1);
#endif
}

}  // namespace

const BlockLayout* layout_of(ggml_type type) {
  for (const BlockLayout& layout : kBlockLayouts) {
    if (layout.type == type) return &layout;
  }
  return nullptr;
}

Panels::Panels(const ggml_tensor* tensor, size_t rows)
    : data_(static_cast<char*>(tensor->data)),
      layout_(*layout_of(tensor->type)),
      rows_(rows),
      block_bytes_(tensor->nb[0]),
      row_bytes_(tensor->nb[1]),
      panel_bytes_(rows * row_bytes_) {
  // These make the moves of bits that block_layout.h describes.
  if (layout_.type == GGML_TYPE_Q5_0 || layout_.type == GGML_TYPE_Q5_1) {
    // Each swaps two digits of a bit's index; together they transpose an 8 by 4 matrix.
    exchanges_ = {
        {0, 0, 0x22222222, 1}, {0, 0, 0x0a0a0a0a, 3}, {0, 0, 0x00cc00cc, 6}, {0, 0, 0x0000f0f0, 12}};
  }
  for (int i = 0; layout_.type == GGML_TYPE_Q6_K && i < 16; ++i) {
    const auto part = [i](int which) { return kQ6_KParts[i / 8][which] + i % 8; };
    exchanges_.push_back({part(2), part(0), 0x0f * kEachByte, 4});
    exchanges_.push_back({part(1), part(0), 0x30 * kEachByte, 2});
  }
}

void Panels::apply(Exchange exchange, char* block) const {
  uint32_t* const low = reinterpret_cast<uint32_t*>(block) + exchange.low * rows_;
  uint32_t* const high = reinterpret_cast<uint32_t*>(block) + exchange.high * rows_;
  for (size_t row = 0, rows = rows_; row < rows; ++row) {
    const uint32_t differing = (low[row] ^ high[row] >> exchange.distance) & exchange.mask;
    low[row] ^= differing;
    high[row] ^= differing << exchange.distance;
  }
}

// Calls `words` for each square of four words by four rows in one block position, and `factor` for each
// factor, with the offsets of that field in ggml's layout and in the packed block.
template <class Words, class Factor>
void Panels::for_each_field(Words words, Factor factor) const {
  const BlockLayout layout = layout_;
  const size_t rows = rows_, row_bytes = row_bytes_;
  for (size_t row = 0; row < rows; row += 4) {
    for (int next = 0; next < layout.words; next += 4) {
      const int word = std::min(next, layout.words - 4);  // the last four may overlap those before
      words(row * row_bytes + layout.words_at + 4 * word, 4 * (word * rows + row));
    }
  }
  for (int i = 0; i < layout.factors; ++i) {
    for (size_t row = 0; row < rows; ++row) {
      const int size = layout.factor_bytes;
      factor(row * row_bytes + layout.factors_at + size * i,
             (4 * layout.words + size * i) * rows + size * row);
    }
  }
}

void Panels::pack(const char* plain, char* panel) const {
  const size_t rows = rows_, row_bytes = row_bytes_;
  for (size_t column = 0; column < row_bytes; column += block_bytes_) {
    const char* const from = plain + column;
    char* const block = panel + column * rows;
    // The hardware follows one stream better than a panel's many, so fetch the next panel in order.
    prefetch(plain + panel_bytes_ + column * rows, block_bytes_ * rows);
    for_each_field(
        [=](size_t at, size_t packed_at) {
          transpose_words(from + at, row_bytes, block + packed_at, 4 * rows);
        },
        [=](size_t at, size_t packed_at) {
          copy_factor(block + packed_at, from + at, layout_.factor_bytes);
        });
    for (const Exchange& exchange : exchanges_) apply(exchange, block);
  }
}

void Panels::unpack(const char* panel, char* plain) const {
  for (size_t column = 0; column < row_bytes_; column += block_bytes_) {
    std::vector<char> block(panel + column * rows_, panel + (column + block_bytes_) * rows_);
    char* const to = plain + column;
    std::for_each(exchanges_.rbegin(), exchanges_.rend(),
                  [&](Exchange exchange) { apply(exchange, block.data()); });
    for_each_field(
        [&](size_t at, size_t packed_at) {
          transpose_words(&block[packed_at], 4 * rows_, to + at, row_bytes_);
        },
        [&](size_t at, size_t packed_at) { copy_factor(to + at, &block[packed_at], layout_.factor_bytes); });
  }
}

// Cuts a range at the borders of panels, and calls `body(panel, start in it, length, bytes before)`.
template <class Body>
void Panels::for_each_piece(size_t offset, size_t size, Body body) const {
  for (size_t done = 0, length; done < size; done += length) {
    const size_t start = (offset + done) % panel_bytes_;
    length = std::min(size - done, panel_bytes_ - start);
    body(data_ + offset + done - start, start, length, done);
  }
}

void Panels::write(const char* plain, size_t offset, size_t size) const {
  for_each_piece(offset, size, [&](char* panel, size_t start, size_t length, size_t done) {
    if (length == panel_bytes_) return pack(plain + done, panel);
    std::vector<char> whole(panel_bytes_);
    unpack(panel, whole.data());
    std::memcpy(&whole[start], plain + done, length);
    pack(whole.data(), panel);
  });
}

void Panels::read(char* plain, size_t offset, size_t size) const {
  std::vector<char> whole(panel_bytes_);
  for_each_piece(offset, size, [&](const char* panel, size_t start, size_t length, size_t done) {
    unpack(panel, whole.data());
    std::memcpy(plain + done, &whole[start], length);
  });
}

}  // namespace llamaloop::kernels
