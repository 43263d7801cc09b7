// Sorts a product's tokens into runs that go through one matrix together: spans of a plain product, or
// the tokens that chose one expert.
#pragma once

#include "../isa/vector.h"
#include "ggml.h"

namespace llamaloop::kernels {
namespace {

struct Run {
  int64_t matrix;
  int first, count;  // in the sorted order
};

// A use is one row of the result: a token, or one of a token's choices of an expert.
class Runs {
 public:
  struct Place {
    int run, index;
  };

  static size_t bytes(const ggml_tensor* node) {
    const size_t uses = ggml_nrows(node);
    return whole_lines(uses * (sizeof(float*) + sizeof(Place) + sizeof(Run)) +
                       node->src[0]->ne[2] * sizeof(int));
  }

  // No span is much longer than `span`, and all but the last are multiples of `step`.
  Runs(const ggml_tensor* node, int64_t span, int step, char* memory)
      : uses(ggml_nrows(node)),
        outputs(reinterpret_cast<float**>(memory)),
        runs(reinterpret_cast<Run*>(outputs + uses)),
        places(reinterpret_cast<Place*>(runs + uses)) {
    if (node->op == GGML_OP_MUL_MAT_ID) {
      sort_by_expert(node->src[2], node->src[0]->ne[2], reinterpret_cast<int*>(places + uses));
    } else {
      cut_into_spans(divide_up(uses, divide_up(uses, span) * step) * step);
    }
    for (int use = 0; use < uses; ++use) {
      const Place place = places[use];
      outputs[runs[place.run].first + place.index] = static_cast<float*>(node->data) + use * node->ne[0];
    }
  }

  const int uses;
  float** const outputs;  // in the sorted order
  Run* const runs;
  Place* const places;  // by use
  int count = 0;

 private:
  void cut_into_spans(int span) {
    for (int first = 0; first < uses; first += span) runs[count++] = {0, first, lesser(span, uses - first)};
    for (int use = 0; use < uses; ++use) places[use] = {use / span, use % span};
  }

  void sort_by_expert(const ggml_tensor* choices, int experts, int* run_of_expert) {
    for (int expert = 0; expert < experts; ++expert) run_of_expert[expert] = -1;
    for (int use = 0; use < uses; ++use) {
      const int expert =
          load<int32_t>(static_cast<const char*>(choices->data) + use / choices->ne[0] * choices->nb[1] +
                        use % choices->ne[0] * choices->nb[0]);
      int& run = run_of_expert[expert];
      if (run < 0) runs[run = count++] = {expert, 0, 0};
      places[use] = {run, runs[run].count++};
    }
    for (int run = 1; run < count; ++run) runs[run].first = runs[run - 1].first + runs[run - 1].count;
  }
};

}  // namespace
}  // namespace llamaloop::kernels
