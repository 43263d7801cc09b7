#include "engine/image/bitmap.h"

#include <algorithm>
#include <string>

// In native/deps/src/lib.rs.
extern "C" void llamaloop_decode_image(const uint8_t* bytes, size_t length, uint64_t most_pixels,
                                       uint32_t longest_side, void* taker,
                                       void (*take)(void*, uint32_t, uint32_t, const uint8_t*, size_t));

namespace llamaloop {
namespace {

constexpr uint64_t kMostPixels = 64'000'000;
// No projector looks closer.
constexpr uint32_t kLongestSide = 4096;
// Projectors round a thinner image down to nothing.
constexpr uint32_t kMostElongation = 200;

struct Decoded {
  Bitmap bitmap;
  std::string error;
};

void take(void* into, uint32_t width, uint32_t height, const uint8_t* bytes, size_t length) noexcept try {
  Decoded& decoded = *static_cast<Decoded*>(into);
  if (width == 0) return void(decoded.error.assign(bytes, bytes + length));
  decoded.bitmap.rgb.resize(length / 4 * 3);
  uint8_t* out = decoded.bitmap.rgb.data();
  for (const uint8_t* pixel = bytes; pixel < bytes + length; pixel += 4) {
    for (int channel = 0; channel < 3; channel++)
      *out++ = 255 - ((255 - pixel[channel]) * pixel[3] + 127) / 255;
  }
  decoded.bitmap.width = width;
  decoded.bitmap.height = height;
} catch (const std::bad_alloc&) {
}

}  // namespace

Bitmap decode_image(const std::vector<uint8_t>& file) {
  if (file.empty()) throw ImageError("it is empty");
  Decoded decoded;
  llamaloop_decode_image(file.data(), file.size(), kMostPixels, kLongestSide, &decoded, take);
  const auto [least, most] = std::minmax(decoded.bitmap.width, decoded.bitmap.height);
  if (least == 0) throw ImageError(decoded.error.empty() ? "there is no memory for it" : decoded.error);
  if (most > kMostElongation * least)
    throw ImageError("one side is over " + std::to_string(kMostElongation) + " times the other");
  return std::move(decoded.bitmap);
}

}  // namespace llamaloop
