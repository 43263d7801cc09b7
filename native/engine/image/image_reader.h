#pragma once

#include <future>

#include "engine/image/projector.h"

namespace llamaloop {

struct PlacedImage {
  size_t start;  // of its tokens in the prompt
  std::shared_ptr<const Image> image;
};

// Evaluates a prompt's image cells. Each image is encoded on another thread, and only when the cache lacks
// it.
class ImageReader {
 public:
  ImageReader(Projector* projector, std::vector<PlacedImage> images)
      : projector_(projector), images_(std::move(images)) {}
  ~ImageReader() { cancel(); }

  // How many cells from `index` on can go into one batch of about `budget`; 0 while they are being encoded.
  size_t ready_cells(size_t index, size_t budget);
  // Those cells, in a batch of their own.
  void evaluate(const Model& model, const Tokens& text, size_t index, size_t count, int slot);

  bool is_encoding() const;
  void cancel() { is_cancelled_ = true; }

 private:
  const Tile* tile_at(size_t index) const;

  Projector* projector_;
  std::vector<PlacedImage> images_;
  size_t start_ = 0;  // of the image that `tiles_` or `encoding_` belong to
  std::vector<Tile> tiles_;
  std::atomic<bool> is_cancelled_ = false;
  std::future<std::vector<Tile>> encoding_;  // last, so that it is waited for first
};

}  // namespace llamaloop
