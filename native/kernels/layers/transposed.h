#pragma once

#include "../isa/vector.h"

namespace llamaloop::kernels {
namespace {

// Copies `rows` rows of `columns` floats so that they become columns. Strides count floats.
template <class Isa>
__attribute__((noinline)) void copy_transposed(const float* from, size_t from_stride, int64_t rows,
                                               int64_t columns, float* to, size_t to_stride) {
  constexpr int kLanes = Isa::kLanes;
  const int64_t square_rows = rows / kLanes * kLanes, square_columns = columns / kLanes * kLanes;
  for (int64_t row = 0; row < square_rows; row += kLanes) {
    for (int64_t column = 0; column < square_columns; column += kLanes) {
      typename Isa::Words square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) square[i] =
          load<typename Isa::Words>(from + (row + i) * from_stride + column);
      transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_stride + row, square[i]);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < square_rows ? square_columns : 0; column < columns; ++column)
      to[column * to_stride + row] = from[row * from_stride + column];
  }
}

}  // namespace
}  // namespace llamaloop::kernels
