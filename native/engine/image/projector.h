#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "engine/image/bitmap.h"
#include "engine/model.h"
#include "mtmd.h"

namespace llamaloop {

class CpuTurn;

struct Image {
  std::vector<uint8_t> file;
  std::vector<uint32_t> hash;  // of the file and the projector
};

// What a run of an image's cells is evaluated from.
struct Tile {
  size_t offset, cells;  // among the image's tokens
  std::vector<float> embeddings;
  std::vector<mtmd_decoder_pos> positions;  // as if the tile opened the text; empty without M-RoPE
  bool is_causal;
};

// Others encode only sound.
bool encodes_images(const std::string& projector_path);

// Turns images into a model's input. Its file is loaded on first use. Any thread may use it.
class Projector {
 public:
  Projector(const Model& model, std::string path);

  // The image's cells, with the tokens that its model expects around and between them.
  Tokens lay_out(const Image& image);
  // The tiles that end after `first` of those tokens. Shares the CPU with running batches, and throws soon
  // after `is_cancelled` is set.
  std::vector<Tile> encode(const Image& image, size_t first, const std::atomic<bool>& is_cancelled);

 private:
  using Chunks = Owned<mtmd_input_chunks, mtmd_input_chunks_free>;

  mtmd_context* context();
  void load(int most_cells);
  Chunks chunks_of(uint32_t width, uint32_t height, const uint8_t* rgb) const;
  static bool between_nodes(ggml_tensor* node, bool is_asking, void* self);

  const Model& model_;
  const std::string path_;
  std::mutex loading_, encoding_;
  Owned<mtmd_context, mtmd_free> context_;
  // Of the encoding in progress.
  const std::atomic<bool>* is_cancelled_ = nullptr;
  CpuTurn* turn_ = nullptr;
};

}  // namespace llamaloop
