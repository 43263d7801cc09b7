#include "engine/image/projector.h"

#include "engine/cpu_turn.h"
#include "engine/image/cells.h"
#include "engine/runtime.h"
#include "kernels/kernels.h"

namespace llamaloop {
namespace {

constexpr double kTurnMs = 100;
constexpr uint32_t kLargeSide = 4096;

template <class Visit>
void for_each_chunk(const mtmd_input_chunks* chunks, Visit visit) {
  for (size_t i = 0, offset = 0; i < mtmd_input_chunks_size(chunks); i++) {
    const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, i);
    const size_t size = mtmd_input_chunk_get_n_tokens(chunk);
    visit(chunk, mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_TEXT, offset, size);
    offset += size;
  }
}

}  // namespace

bool encodes_images(const std::string& path) { return mtmd_get_cap_from_file(path.c_str()).inp_vision; }

Projector::Projector(const Model& model, std::string path) : model_(model), path_(std::move(path)) {
  if (!encodes_images(path_))
    throw std::runtime_error("its projector " + path_ + " is not a GGUF file that encodes images");
}

void Projector::load(int most_cells) {
  mtmd_context_params params = mtmd_context_params_default();
  params.device = model_.gpu_layers == 0 ? kernels::projector_device() : nullptr;
  params.use_gpu = model_.gpu_layers > 0 || params.device;
  params.flash_attn_type = params.device ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_AUTO;
  params.n_threads = model_.threads;
  params.print_timings = params.warmup = false;
  params.image_max_tokens = most_cells;
  params.cb_eval = between_nodes;
  params.cb_eval_user_data = this;
  take_logged_error();
  context_.reset();
  context_.reset(mtmd_init_from_file(path_.c_str(), model_.weights(), params));
  if (!context_)
    throw std::runtime_error("the projector " + path_ + " cannot be used: " + take_logged_error());
}

mtmd_context* Projector::context() {
  const std::lock_guard lock(loading_);
  if (context_) return context_.get();
  load(-1);
  if (!mtmd_decode_use_non_causal(context_.get(), nullptr)) return context_.get();
  // Cells that see each other must fit one batch.
  size_t largest = 0;
  for_each_chunk(chunks_of(kLargeSide, kLargeSide, nullptr).get(),
                 [&](auto, bool, size_t, size_t size) { largest = std::max(largest, size); });
  if (largest > Model::kBatchTokens) load(Model::kBatchTokens);
  return context_.get();
}

// Without pixels, the chunks have only their sizes.
Projector::Chunks Projector::chunks_of(uint32_t width, uint32_t height, const uint8_t* rgb) const {
  const Owned<mtmd_bitmap, mtmd_bitmap_free> bitmap(mtmd_bitmap_init(width, height, rgb));
  const mtmd_input_part part{nullptr, bitmap.get()}, *parts[] = {&part};
  Chunks chunks(mtmd_input_chunks_init());
  take_logged_error();
  if (mtmd_tokenize_from_parts(context_.get(), chunks.get(), parts, 1, false) != 0)
    throw ImageError(take_logged_error());
  return chunks;
}

Tokens Projector::lay_out(const Image& image) {
  const Bitmap bitmap = decode_image(image.file);
  context();
  Tokens tokens;
  const auto add = [&](const mtmd_input_chunk* chunk, bool is_tile, size_t offset, size_t size) {
    if (!is_tile) {
      const Token* text = mtmd_input_chunk_get_tokens_text(chunk, &size);
      return void(tokens.insert(tokens.end(), text, text + size));
    }
    const size_t positions = mtmd_input_chunk_get_n_pos(chunk);
    if (positions > size) throw ImageError("it is too thin for this model");
    for (size_t i = 0; i < size; i++)
      tokens.push_back(image_cell(image.hash[(offset + i) % image.hash.size()], i < positions));
  };
  for_each_chunk(chunks_of(bitmap.width, bitmap.height, nullptr).get(), add);
  return tokens;
}

// ggml stops after each node that this asks for. It has no other way to leave a graph than an exception.
bool Projector::between_nodes(ggml_tensor* node, bool is_asking, void* self) {
  const Projector& projector = *static_cast<Projector*>(self);
  if (*projector.is_cancelled_) throw std::runtime_error("cancelled");
  if (!projector.turn_) return !is_asking;
  projector.turn_->give_way_after(kTurnMs);
  return !is_asking || node->op == GGML_OP_MUL_MAT;
}

std::vector<Tile> Projector::encode(const Image& image, size_t first, const std::atomic<bool>& is_cancelled) {
  mtmd_context* const encoder = context();
  const std::lock_guard lock(encoding_);
  if (is_cancelled) throw std::runtime_error("cancelled");
  const Bitmap bitmap = decode_image(image.file);
  const Chunks chunks = chunks_of(bitmap.width, bitmap.height, bitmap.rgb.data());
  std::optional<CpuTurn> turn;
  turn_ = model_.gpu_layers == 0 ? &turn.emplace() : nullptr;
  is_cancelled_ = &is_cancelled;
  kernels::set_projector_threads(model_.threads);

  std::vector<Tile> tiles;
  for_each_chunk(chunks.get(), [&](const mtmd_input_chunk* chunk, bool is_tile, size_t offset, size_t size) {
    if (!is_tile || offset + size <= first) return;
    take_logged_error();
    if (mtmd_encode_chunk(encoder, chunk) != 0)
      throw std::runtime_error("an image could not be encoded: " + take_logged_error());
    const float* output = mtmd_get_output_embd(encoder);
    Tile& tile = tiles.emplace_back(Tile{offset,
                                         size,
                                         {output, output + size * llama_model_n_embd_inp(model_.weights())},
                                         {},
                                         !mtmd_decode_use_non_causal(encoder, chunk)});
    for (size_t i = 0; i < size && mtmd_decode_use_mrope(encoder); i++)
      tile.positions.push_back(
          mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(chunk), 0, i));
  });
  return tiles;
}

}  // namespace llamaloop
