#include "engine/image/image_reader.h"

#include "engine/batch.h"
#include "engine/image/cells.h"

namespace llamaloop {

bool ImageReader::is_encoding() const {
  return encoding_.valid() && encoding_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

const Tile* ImageReader::tile_at(size_t index) const {
  const auto found = std::find_if(tiles_.begin(), tiles_.end(), [&](const Tile& tile) {
    return start_ + tile.offset <= index && index < start_ + tile.offset + tile.cells;
  });
  return found == tiles_.end() ? nullptr : &*found;
}

size_t ImageReader::ready_cells(size_t index, size_t budget) {
  if (is_encoding()) return 0;
  if (encoding_.valid()) tiles_ = encoding_.get();
  if (const Tile* tile = tile_at(index)) {
    const size_t left = start_ + tile->offset + tile->cells - index;
    if (!tile->is_causal && left > Model::kBatchTokens)
      throw std::runtime_error("an image does not fit a batch");
    return tile->is_causal ? std::min({left, budget, size_t{Model::kBatchTokens}}) : left;
  }
  const auto placed = std::find_if(images_.rbegin(), images_.rend(),
                                   [&](const PlacedImage& one) { return one.start <= index; });
  if (!projector_ || placed == images_.rend())
    throw std::runtime_error("the prompt has cells that belong to no image");
  start_ = placed->start;
  tiles_.clear();
  encoding_ = std::async(std::launch::async, [this, image = placed->image, first = index - start_] {
    std::vector<Tile> tiles = projector_->encode(*image, first, is_cancelled_);
    if (tiles.empty() || tiles[0].offset > first)
      throw std::runtime_error("an image has other cells than its prompt");
    return tiles;
  });
  return 0;
}

void ImageReader::evaluate(const Model& model, const Tokens& text, size_t index, size_t count, int slot) {
  const Tile& tile = *tile_at(index);
  const size_t first = index - start_ - tile.offset, width = tile.embeddings.size() / tile.cells;
  const auto base = static_cast<llama_pos>(position_at(text, start_ + tile.offset));
  // With M-RoPE, llama.cpp reads four rows of positions.
  std::vector<llama_pos> positions(4 * count);
  for (size_t i = 0; i < count; i++) {
    if (tile.positions.empty()) {
      positions[i] = base + static_cast<llama_pos>(first + i);
      continue;
    }
    const mtmd_decoder_pos& at = tile.positions[first + i];
    positions[i] = base + at.t;
    positions[count + i] = base + at.y;
    positions[2 * count + i] = base + at.x;
    positions[3 * count + i] = at.z;
  }
  std::vector<int32_t> ones(count, 1);
  std::vector<llama_seq_id*> slots(count, &slot);
  std::vector<int8_t> outputs(count);
  const auto restore = [](llama_context* context) { llama_set_causal_attn(context, true); };
  const std::unique_ptr<llama_context, decltype(restore)> causal_again(model.context(), restore);
  llama_set_causal_attn(model.context(), tile.is_causal);
  run_batch(model, model.context(),
            {static_cast<int32_t>(count), nullptr, const_cast<float*>(&tile.embeddings[first * width]),
             positions.data(), ones.data(), slots.data(), outputs.data()});
  if (&tile == &tiles_.back() && first + count == tile.cells) tiles_ = {};
}

}  // namespace llamaloop
