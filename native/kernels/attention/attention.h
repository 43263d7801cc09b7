// Flash attention over an F16 cache: cuts the work into tasks, runs both passes on each, and merges them.
#pragma once

#include <omp.h>

#include "../instruction_set.h"
#include "dense_pass.h"
#include "sparse_pass.h"

namespace llamaloop::kernels {
namespace {

template <class Isa>
class Attention {
  // A key head serves this many rows at once, to share its conversion; a task's rows fit the L2 cache.
  static constexpr int kRowsPerHead = 192, kRowsPerTask = 256;
  static constexpr int kTasksPerThread = 4;

 public:
  Attention(ggml_tensor* node, int threads)
      : node_(node),
        keys_(node->src[1]),
        values_(node->src[2]),
        threads_(threads),
        tokens_(node->src[0]->ne[1]),
        heads_(node->src[1]->ne[2]),
        group_(node->src[0]->ne[2] / heads_),
        tiles_(divide_up(node->src[1]->ne[1], kTileCells)),
        task_tokens_(even_share(tokens_, kRowsPerHead / group_)),
        task_heads_(even_share(heads_, kRowsPerTask / (task_tokens_ * group_))),
        parts_(divide_up(tokens_, task_tokens_) * divide_up(heads_, task_heads_)),
        row_bytes_(sizeof(Row) + sizeof(float) * (keys_.head_size + values_.head_size)),
        task_bytes_(row_bytes_ * task_tokens_ * task_heads_ * group_) {
    // With too few parts of tokens and heads to keep the threads level, they split the cache as well.
    while (parts_ * splits_ % threads != 0 && parts_ * splits_ < kTasksPerThread * threads &&
           splits_ < tiles_) {
      ++splits_;
    }
  }

  void run(Workspace& workspace) const {
    const size_t pending_bytes = whole_lines(sizeof(CellSet) * task_tokens_ * divide_up(tiles_, splits_));
    const size_t thread_bytes = pending_bytes + greater(DensePass<Isa>::scratch_bytes(
                                                            keys_.head_size, values_.head_size, task_tokens_),
                                                        SparsePass::scratch_bytes(task_heads_ * group_));
    // The rows of a split part outlive their task, until the merge.
    const int tasks = parts_ * splits_, row_sets = splits_ > 1 ? tasks : threads_;
    char* const rows = workspace.reserve(task_bytes_ * row_sets + thread_bytes * threads_);

#pragma omp parallel num_threads(threads_)
    {
      const int thread = omp_get_thread_num();
      char* const own = rows + task_bytes_ * row_sets + thread_bytes * thread;
#pragma omp for schedule(dynamic) nowait
      for (int index = 0; index < tasks; ++index) {
        const Task task = describe(index, rows + task_bytes_ * (splits_ > 1 ? index : thread), own);
        begin(task);
        DensePass<Isa>(task, own + pending_bytes).run();
        SparsePass(task, own + pending_bytes).run();
        for (int row = 0; splits_ == 1 && row < task.heads * task.tokens * group_; ++row) finish(task, row);
      }
      if (splits_ > 1) {
#pragma omp barrier
        for (int index = 0; index < tasks; index += splits_) {
          const Task task = describe(index, rows + task_bytes_ * index, own);
#pragma omp for schedule(static) nowait
          for (int row = 0; row < task.heads * task.tokens * group_; ++row) finish(task, row);
        }
      }
    }
  }

 private:
  static int even_share(int count, int most) { return divide_up(count, divide_up(count, greater(most, 1))); }

  Task describe(int index, char* rows, char* pending) const {
    // Late tokens see the most cells, so they start first.
    const int split = index % splits_, part = parts_ - 1 - index / splits_;
    const int head_parts = divide_up(heads_, task_heads_);
    const int token = part / head_parts * task_tokens_, head = part % head_parts * task_heads_;
    // Splits take tiles in turn, which keeps them level wherever in the cache a sequence lies.
    return {keys_,
            values_,
            node_->src[3],
            node_->src[1]->ne[1],
            group_,
            token,
            lesser(task_tokens_, tokens_ - token),
            head,
            lesser(task_heads_, heads_ - head),
            split,
            splits_,
            int(divide_up(tiles_ - split, splits_)),
            rows,
            row_bytes_,
            reinterpret_cast<CellSet*>(pending)};
  }

  void begin(const Task& task) const {
    const ggml_tensor* queries = node_->src[0];
    const float scale = load<float>(node_->op_params) * kLog2E;
    for (int token = 0; token < task.tokens; ++token) {
      for (int tile = 0; tile < task.tiles; ++tile) {
        const int64_t cell = task.first_cell(tile);
        task.pending_in(tile, token) = visible(task.mask_of(token) + cell, task.cells - cell);
      }
      for (int head = 0; head < task.heads * group_; ++head) {
        Row& row = task.row(head / group_, token, head % group_);
        row = Row{Narrow::Floats{}, kLowestScore, keys_.head_size, values_.head_size};
        const auto* query = reinterpret_cast<const float*>(
            static_cast<const char*>(queries->data) + (task.first_token + token) * queries->nb[1] +
            (task.first_head * group_ + head) * queries->nb[2]);
        for (int d = 0; d < keys_.head_size; d += Narrow::kLanes) {
          store(row.query() + d, load<Narrow::Floats>(query + d) * scale);
        }
        std::memset(row.output(), 0, sizeof(float) * values_.head_size);
      }
    }
  }

  static CellSet visible(const Half* mask, int64_t cells_left) {
    CellSet cells = 0;
    if (cells_left < kTileCells) {
      for (int i = 0; i < cells_left; ++i) cells |= CellSet{mask[i] != kHidden} << i;
      return cells;
    }
    const auto hidden = [mask](int i) {
      return _mm256_cmpeq_epi16(load<__m256i>(mask + i), _mm256_set1_epi16(kHidden));
    };
    for (int i = 0; i < kTileCells; i += 32) {
      const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(hidden(i), hidden(i + 16)), 0xd8);
      cells |= CellSet{uint32_t(~_mm256_movemask_epi8(bytes))} << i;
    }
    return cells;
  }

  // Merges one row of `task` with those of the later splits of its part, and writes the result.
  void finish(const Task& task, int index) const {
    using Floats = Narrow::Floats;
    const int head = (task.first_head + index / group_ / task.tokens) * group_ + index % group_;
    const int token = task.first_token + index / group_ % task.tokens;
    const auto part = [&](int split) -> Row& {
      return *reinterpret_cast<Row*>(task.rows + split * task_bytes_ + index * row_bytes_);
    };
    Row& row = part(0);
    for (int split = 1; split < splits_; ++split) {
      Row& other = part(split);
      row.raise_top(other.top);
      const Floats share = power_of_two<Narrow>(splat<Floats>(other.top - row.top));
      row.weights += other.weights * share;
      for (int d = 0; d < row.value_size; d += Narrow::kLanes) {
        store(row.output() + d, load<Floats>(row.output() + d) + load<Floats>(other.output() + d) * share);
      }
    }
    if (const ggml_tensor* sinks = node_->src[4]) {
      Floats sink = splat<Floats>(-__builtin_inff());
      sink[0] = static_cast<const float*>(sinks->data)[head] * kLog2E;
      float scores[Narrow::kLanes];
      store(scores, sink);
      row.weigh<Narrow, Narrow::kLanes>(scores);
    }
    const float total = across(row.weights, kAdd)[0], inverse = total == 0 ? 0 : 1 / total;
    auto* result = reinterpret_cast<float*>(static_cast<char*>(node_->data) + head * node_->nb[1] +
                                            token * node_->nb[2]);
    for (int d = 0; d < row.value_size; d += Narrow::kLanes)
      store(result + d, load<Floats>(row.output() + d) * inverse);
  }

  ggml_tensor* const node_;
  const Cache keys_, values_;
  const int threads_, tokens_, heads_, group_, tiles_;
  const int task_tokens_, task_heads_, parts_;
  const size_t row_bytes_, task_bytes_;
  int splits_ = 1;
};

template <class Isa>
void attend(ggml_tensor* node, Workspace& workspace) {
  Attention<Isa>(node, workspace.threads).run(workspace);
}

}  // namespace
}  // namespace llamaloop::kernels
