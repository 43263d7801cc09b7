#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace llamaloop {

// The image is at fault, and not the model.
struct ImageError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Bitmap {
  uint32_t width = 0, height = 0;
  std::vector<uint8_t> rgb;
};

// A PNG, JPEG, GIF or WebP file as a person sees it: upright, on white, and its first frame if it moves.
Bitmap decode_image(const std::vector<uint8_t>& file);

}  // namespace llamaloop
