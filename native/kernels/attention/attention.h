// Attention in 16-bit integers: deals heads, rows and tiles to threads.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "row_block.h"

namespace llamaloop::kernels {
namespace {

template <class Isa>
class Attention {
  using Block = RowBlock<Isa>;
  using Lines = typename Isa::Words (*)[2];
  // This many rows share each visit to a tile.
  static constexpr int kBlockRows = 32;
  // Minus infinity: the mask of a cell that a token does not see.
  static constexpr Half kHidden = 0xfc00;

  struct Params {
    float scale, alibi, soft_cap;
  };

  // Keys or values.
  struct Cache {
    char* data;
    size_t cell_stride, head_stride;

    explicit Cache(const ggml_tensor* tensor)
        : data(static_cast<char*>(tensor->data)), cell_stride(tensor->nb[1]), head_stride(tensor->nb[2]) {}
    char* at(int64_t cell, int head) const { return data + cell * cell_stride + head * head_stride; }
  };

  // One thread's memory.
  struct Scratch {
    char* blocks;        // by head
    TileScales* scales;  // for each tile of each head that the thread has in hand
    float* scores;       // likewise
    char* staged;        // for each tile if several blocks will read it, else for one
    int* seen_tiles;
    bool* is_staged;
  };

 public:
  Attention(ggml_tensor* node, int threads)
      : node_(node),
        keys_(node->src[1]),
        values_(node->src[2]),
        params_(load<Params>(node->op_params)),
        threads_(threads),
        heads_(node->src[1]->ne[2]),
        group_(node->src[0]->ne[2] / heads_),
        rows_(node->src[0]->ne[1] * group_),
        tiles_(divide_up(node->src[1]->ne[1], kTileCells)),
        shape_{int(node->src[1]->ne[0]), int(node->src[2]->ne[0]), lesser(rows_, kBlockRows),
               params_.soft_cap * kLog2E},
        has_many_rows_(rows_ > kBlockRows),
        tile_bytes_(sizeof(Half) * kTileCells * (shape_.key_size + shape_.value_size)) {}

  void run(const CacheState& state, Workspace& workspace) {
    const int tokens = rows_ / group_;
    const size_t sight_bytes = whole_lines((sizeof(Sight) * tiles_ + sizeof(*last_masks_)) * tokens);
    Scratch unplaced;
    thread_bytes_ = lay_out(0, unplaced);
    const size_t copy_bytes = state.is_rounded ? 0 : tile_bytes_ * tiles_ * heads_;
    char* const memory = workspace.reserve(sight_bytes + copy_bytes + thread_bytes_ * threads_);
    if (!state.is_rounded) place_copies(memory + sight_bytes);
    const int64_t unrounded = state.is_rounded ? state.fresh_count : node_->src[1]->ne[1];
    sights_ = reinterpret_cast<Sight*>(memory);
    last_masks_ = reinterpret_cast<Half(*)[kTileCells]>(sights_ + size_t(tokens) * tiles_);
    scratches_ = memory + sight_bytes + copy_bytes;

#pragma omp parallel num_threads(threads_)
    {
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < unrounded * heads_; ++i)
        round(state.is_rounded ? state.fresh_cells[i / heads_] : i / heads_, i % heads_);
#pragma omp for schedule(static)
      for (int token = 0; token < tokens; ++token) read_mask(token);
      has_many_rows_ ? share_heads() : share_tiles();
    }
  }

 private:
  void place_copies(char* memory) {
    for (Cache* cache : {&keys_, &values_}) {
      cache->data = memory;
      cache->head_stride = sizeof(Half) * (cache == &keys_ ? shape_.key_size : shape_.value_size);
      cache->cell_stride = cache->head_stride * heads_;
      memory = cache->at(tiles_ * kTileCells, 0);
      char* const end = cache->at(node_->src[1]->ne[1], 0);
      std::memset(end, 0, memory - end);
    }
  }

  void round(int64_t cell, int head) const {
    const auto halves = [&](int source) {
      return reinterpret_cast<const Half*>(Cache(node_->src[source]).at(cell, head));
    };
    Rounding<Isa>::cell(halves(1), shape_.key_size, halves(2), shape_.value_size, keys_.at(cell, head),
                        values_.at(cell, head));
  }

  size_t lay_out(uintptr_t start, Scratch& scratch) const {
    uintptr_t at = start;
    const auto take = [&](auto*& part, size_t bytes) {
      part = reinterpret_cast<decltype(+part)>(at);
      at += whole_lines(bytes);
    };
    const size_t slots = has_many_rows_ ? tiles_ : divide_up(tiles_, threads_) * heads_;
    take(scratch.blocks, whole_lines(Block::bytes(shape_)) * (has_many_rows_ ? 1 : heads_));
    take(scratch.scales, sizeof(TileScales) * slots);
    take(scratch.scores, sizeof(float) * kTileCells * shape_.most_rows * slots);
    take(scratch.staged, tile_bytes_ * (has_many_rows_ ? tiles_ : 1));
    take(scratch.seen_tiles, sizeof(int) * (tiles_ + 1));
    take(scratch.is_staged, tiles_);
    return at - start;
  }

  Scratch scratch_of(int index) const {
    Scratch scratch;
    lay_out(reinterpret_cast<uintptr_t>(scratches_ + thread_bytes_ * index), scratch);
    return scratch;
  }

  Block block_of(const Scratch& scratch, int head, int rows) const {
    return {shape_, scratch.blocks + whole_lines(Block::bytes(shape_)) * head, rows};
  }

  void see_all(int token) const {
    for (int tile = 0; tile < tiles_; ++tile) {
      const int count = lesser<int64_t>(kTileCells, node_->src[1]->ne[1] - tile * kTileCells);
      sights_[size_t(token) * tiles_ + tile] = {~uint64_t{0} >> (kTileCells - count), nullptr};
    }
  }

  void read_mask(int token) const {
    if (!node_->src[3]) return see_all(token);
    const Half* mask = row_of<Half>(node_->src[3], token);
    for (int tile = 0; tile < tiles_; ++tile, mask += kTileCells) {
      Half* last = last_masks_[token];
      const int count = lesser<int64_t>(kTileCells, node_->src[1]->ne[1] - tile * kTileCells);
      for (int i = 0; count < kTileCells && i < kTileCells; ++i) last[i] = i < count ? mask[i] : kHidden;
      const Half* cells = count < kTileCells ? last : mask;
      uint64_t seen = 0;
      __m256i biases{};
      for (int i = 0; i < kTileCells; i += 32) {
        __m256i hidden[2];
        for (int half = 0; half < 2; ++half) {
          const __m256i values = load<__m256i>(cells + i + 16 * half);
          hidden[half] = _mm256_cmpeq_epi16(values, _mm256_set1_epi16(kHidden));
          biases |= values & ~hidden[half];
        }
        const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(hidden[0], hidden[1]), 0xd8);
        seen |= uint64_t{uint32_t(~_mm256_movemask_epi8(bytes))} << i;
      }
      Sight& sight = sights_[size_t(token) * tiles_ + tile];
      sight = {seen, _mm256_testz_si256(biases, biases) ? nullptr : cells};
    }
  }

  // While these are read, the same head's cells in `next_tile` are fetched.
  static Cells cells_of(const Cache& cache, int tile, int head, int next_tile) {
    return {cache.at(tile * kTileCells, head), cache.cell_stride, cache.at(next_tile * kTileCells, head),
            cache.cell_stride, sizeof(Half)};
  }

  // While all heads are read, a whole tile of `next` is fetched from start to end, as memory gives it
  // fastest. Staging fetches half of each head's share, and the product the rest, so that memory never waits.
  static Cells cells_of(const Cache& cache, int tile, int head, const Cache& next, int next_tile) {
    return {cache.at(tile * kTileCells, head), cache.cell_stride,
            next.at(next_tile * kTileCells, head * kTileCells), next.head_stride / 2, 1};
  }
  static const char* rest_of_share(const Cells& cells) { return cells.next + kTileCells * cells.next_stride; }

  Lines staged_keys(const Scratch& scratch, int tile) const {
    return reinterpret_cast<Lines>(scratch.staged + tile_bytes_ * tile);
  }
  Lines staged_values(const Scratch& scratch, int tile) const {
    return staged_keys(scratch, tile) + kTileCells / (2 * Isa::kLanes) * shape_.key_size / 2;
  }
  float* scores_of(const Scratch& scratch, size_t slot) const {
    return scratch.scores + slot * shape_.most_rows * kTileCells;
  }

  void begin(const Block& block, int head, int first, int rows) const {
    for (int row = 0; row < rows; ++row) {
      const int token = (first + row) / group_, query_head = head * group_ + (first + row) % group_;
      block.begin(row, row_of<float>(node_->src[0], token, query_head), params_.scale * kLog2E,
                  sights_ + size_t(token) * tiles_);
    }
  }

  void finish(const Block& block, int head, int first, int rows) const {
    const ggml_tensor* sinks = node_->src[4];
    for (int row = 0; row < rows; ++row) {
      const int token = (first + row) / group_, query_head = head * group_ + (first + row) % group_;
      const float sink =
          sinks ? static_cast<const float*>(sinks->data)[query_head] * kLog2E : -__builtin_inff();
      block.finish(row, sink, row_of<float>(node_, query_head, token));
    }
  }

  // Lists the tiles that these rows see, and repeats the last so that each has a next. Returns their count.
  int list_seen_tiles(int first, int rows, int* listed) const {
    int count = 0;
    for (int tile = 0; tile < tiles_; ++tile) {
      uint64_t seen = 0;
      for (int token = (first + rows - 1) / group_; token >= first / group_ && !seen; --token)
        seen = sights_[size_t(token) * tiles_ + tile].cells;
      if (seen) listed[count + 1] = listed[count] = tile, ++count;
    }
    return count;
  }

  // Many rows keep the processor busy. A thread stages one head once, for block after block of them.
  void share_heads() const {
    // Each part of a head's rows stages the head again, so there are only as many as level the threads.
    const int blocks = divide_up(rows_, kBlockRows);
    int parts = 1;
    while (heads_ * parts % threads_ != 0 && heads_ * parts < 4 * threads_ && parts < blocks) ++parts;
    const Scratch scratch = scratch_of(omp_get_thread_num());
#pragma omp for schedule(dynamic) nowait
    for (int task = 0; task < heads_ * parts; ++task) {
      const int part = parts - 1 - task / heads_;  // late tokens see the most cells, so they start first
      std::memset(scratch.is_staged, 0, tiles_);
      for (int block = blocks * part / parts; block < blocks * (part + 1) / parts; ++block)
        attend_block(scratch, task % heads_, block * kBlockRows,
                     lesser(kBlockRows, rows_ - block * kBlockRows));
    }
  }

  void attend_block(const Scratch& scratch, int head, int first, int rows) const {
    const Block block = block_of(scratch, 0, rows);
    const int *tiles = scratch.seen_tiles, *end = tiles + list_seen_tiles(first, rows, scratch.seen_tiles);
    begin(block, head, first, rows);
    for (const int* at = tiles; at < end; ++at) {
      const int tile = *at;
      TileScales& scales = scratch.scales[tile];
      if (!scratch.is_staged[tile]) {
        Staging<Isa>::keys(cells_of(keys_, tile, head, at[1]), shape_.key_size, staged_keys(scratch, tile),
                           scales);
        Staging<Isa>::values(cells_of(values_, tile, head, at[1]), shape_.value_size,
                             staged_values(scratch, tile));
        scratch.is_staged[tile] = true;
      }
      block.score(tile, staged_keys(scratch, tile), scales, scores_of(scratch, tile),
                  staged_keys(scratch, at[1]));
    }
    block.fix_grids(block);
    for (const int* at = tiles; at < end; ++at)
      block.weigh(*at, staged_values(scratch, *at), scratch.scales[*at], scores_of(scratch, *at),
                  staged_values(scratch, at[1]));
    finish(block, head, first, rows);
  }

  // Few rows wait for memory. Each thread reads its own stretch of the cache whole, and the first gathers.
  void share_tiles() const {
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const Scratch scratch = scratch_of(thread), gathered = scratch_of(0);
    const int seen = list_seen_tiles(0, rows_, scratch.seen_tiles);
    const int *tiles = scratch.seen_tiles + seen * thread / threads,
              count = seen * (thread + 1) / threads - seen * thread / threads;
    const auto gather = [&](int head, auto add) {
      for (int other = 1; other < threads; ++other)
        (block_of(gathered, head, rows_).*add)(block_of(scratch_of(other), head, rows_));
    };

    for (int head = 0; head < heads_; ++head) begin(block_of(scratch, head, rows_), head, 0, rows_);
    for (int i = 0; i < count; ++i) {
      TileScales* scales = scratch.scales + i * heads_;
      for (int head = 0; head < heads_; ++head) {
        const Cells cells = i + 1 < count ? cells_of(keys_, tiles[i], head, keys_, tiles[i + 1])
                                          : cells_of(keys_, tiles[i], head, values_, tiles[0]);
        Staging<Isa>::keys(cells, shape_.key_size, staged_keys(scratch, 0), scales[head]);
        block_of(scratch, head, rows_)
            .score(tiles[i], staged_keys(scratch, 0), scales[head], scores_of(scratch, i * heads_ + head),
                   rest_of_share(cells));
      }
    }
#pragma omp barrier
#pragma omp for schedule(static)
    for (int head = 0; head < heads_; ++head) gather(head, &Block::raise_tops);

    for (int head = 0; head < heads_; ++head)
      block_of(scratch, head, rows_).fix_grids(block_of(gathered, head, rows_));
    for (int i = 0; i < count; ++i) {
      for (int head = 0; head < heads_; ++head) {
        const TileScales& scales = scratch.scales[i * heads_ + head];
        const Cells cells = cells_of(values_, tiles[i], head, values_, tiles[lesser(i + 1, count - 1)]);
        Staging<Isa>::values(cells, shape_.value_size, staged_values(scratch, 0));
        block_of(scratch, head, rows_)
            .weigh(tiles[i], staged_values(scratch, 0), scales, scores_of(scratch, i * heads_ + head),
                   rest_of_share(cells));
      }
    }
#pragma omp barrier
#pragma omp for schedule(static) nowait
    for (int head = 0; head < heads_; ++head) {
      gather(head, &Block::add_sums);
      finish(block_of(gathered, head, rows_), head, 0, rows_);
    }
  }

  ggml_tensor* const node_;
  Cache keys_, values_;  // rounded: the node's own, or copies

  const Params params_;
  const int threads_, heads_, group_, rows_, tiles_;
  const typename Block::Shape shape_;
  const bool has_many_rows_;
  const size_t tile_bytes_;
  size_t thread_bytes_ = 0;
  Sight* sights_ = nullptr;                   // by token, then tile
  Half (*last_masks_)[kTileCells] = nullptr;  // each token's, filled out to a whole tile
  char* scratches_ = nullptr;
};

template <class Isa>
void attend(ggml_tensor* node, const CacheState& state, Workspace& workspace) {
  Attention<Isa>(node, workspace.threads).run(state, workspace);
}

}  // namespace
}  // namespace llamaloop::kernels
