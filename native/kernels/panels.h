#pragma once

#include <cstddef>
#include <vector>

#include "block_layout.h"

namespace llamaloop::kernels {

// The memory of a packed matrix, read and written at the offsets of ggml's layout.
class Panels {
 public:
  // `rows` is the height of a panel, a multiple of four.
  Panels(const ggml_tensor* tensor, size_t rows);

  size_t panel_bytes() const { return panel_bytes_; }

  void write(const char* plain, size_t offset, size_t size) const;
  void read(char* plain, size_t offset, size_t size) const;

 private:
  // Swaps the bits under `mask` in word `low` of each row with those `distance` places further up in word
  // `high`. Doing it again undoes it.
  struct Exchange {
    int low, high;
    uint32_t mask;
    int distance;
  };

  void apply(Exchange exchange, char* block) const;
  template <class Words, class Factor>
  void for_each_field(Words words, Factor factor) const;
  template <class Body>
  void for_each_piece(size_t offset, size_t size, Body body) const;
  void pack(const char* plain, char* panel) const;
  void unpack(const char* panel, char* plain) const;

  char* const data_;
  const BlockLayout layout_;
  const size_t rows_, block_bytes_, row_bytes_, panel_bytes_;
  std::vector<Exchange> exchanges_;
};

}  // namespace llamaloop::kernels
