#pragma once

#include <deque>
#include <unordered_map>

#include "engine/model.h"
#include "engine/sequence.h"

namespace llamaloop {

// The model's last hidden states for each running sequence. A prediction head reads each token beside the
// state of the one before.
class HiddenRows {
 public:
  HiddenRows(const Model& model, size_t most_rows);

  size_t width() const { return width_; }
  // The first position from which a head can read the sequence to its end; the text's length if none.
  size_t first_readable(const Sequence& sequence) const;
  const float* before(const Sequence& sequence, size_t position) const;

  void note_step(const Sequence& sequence, size_t position, int row);
  void note_end(const Sequence& sequence) { rows_.erase(&sequence); }

 private:
  struct Rows {
    size_t first = 0;
    std::deque<std::vector<float>> states;
  };

  llama_context* context_;
  size_t width_, most_rows_;
  std::unordered_map<const Sequence*, Rows> rows_;
};

}  // namespace llamaloop
