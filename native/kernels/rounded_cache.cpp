#include "rounded_cache.h"

namespace llamaloop::kernels {
namespace {

// The `extra` of a rounded tensor. Buffers in host memory leave that field alone.
char rounded_mark;

bool is_rounded(const ggml_tensor* view) { return view->view_src && view->view_src->extra == &rounded_mark; }

// The write since the last attention that fills whole rows of what `view` shows.
const ggml_tensor* write_before(ggml_cgraph* graph, int index, const ggml_tensor* view) {
  while (view->view_src && --index >= 0) {
    const ggml_tensor* node = ggml_graph_node(graph, index);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) break;
    if (node->op != GGML_OP_SET_ROWS || node->view_src != view->view_src) continue;
    const bool is_whole = node->data == view->data && node->ne[0] == view->ne[0] * view->ne[2] &&
                          node->nb[1] == view->nb[1] && node->ne[1] % kTileCells == 0;
    return is_whole ? node : nullptr;
  }
  return nullptr;
}

}  // namespace

CacheState claim_cache(ggml_cgraph* graph, int index) {
  const ggml_tensor *node = ggml_graph_node(graph, index), *keys = node->src[1], *values = node->src[2];
  const ggml_tensor* write = write_before(graph, index, keys);
  // Some layers read the cache of an earlier one.
  if (!write || !write_before(graph, index, values) || keys->view_src == values->view_src)
    return {is_rounded(keys), nullptr, 0};
  keys->view_src->extra = values->view_src->extra = &rounded_mark;
  return {true, static_cast<const int64_t*>(write->src[1]->data), write->src[1]->ne[0]};
}

bool is_safe_write(ggml_cgraph* graph, int index) {
  const ggml_tensor* write = ggml_graph_node(graph, index);
  if (!is_rounded(write)) return true;
  while (++index < ggml_graph_n_nodes(graph)) {
    const ggml_tensor* node = ggml_graph_node(graph, index);
    if (node->op == GGML_OP_FLASH_ATTN_EXT)
      return node->src[1]->view_src == write->view_src || node->src[2]->view_src == write->view_src;
  }
  return false;
}

}  // namespace llamaloop::kernels
