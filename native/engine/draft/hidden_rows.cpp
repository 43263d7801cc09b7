#include "engine/draft/hidden_rows.h"

#include "llama-ext.h"

namespace llamaloop {

HiddenRows::HiddenRows(const Model& model, size_t most_rows)
    : context_(model.context()), width_(llama_model_n_embd_out(model.weights())), most_rows_(most_rows) {}

size_t HiddenRows::first_readable(const Sequence& sequence) const {
  const size_t size = sequence.tokens.size();
  const auto found = rows_.find(&sequence);
  if (found == rows_.end()) return size;
  const Rows& rows = found->second;
  return rows.first + rows.states.size() + 1 >= size ? rows.first + 1 : size;
}

const float* HiddenRows::before(const Sequence& sequence, size_t position) const {
  const Rows& rows = rows_.at(&sequence);
  return rows.states.at(position - 1 - rows.first).data();
}

void HiddenRows::note_step(const Sequence& sequence, size_t position, int row) {
  Rows& rows = rows_[&sequence];
  // Tokens from a cache leave a gap, and a step that was undone comes again.
  if (position < rows.first || position > rows.first + rows.states.size()) rows.first = position;
  rows.states.resize(position - rows.first);
  for (; position < sequence.evaluated; position++) {
    const float* state = llama_get_embeddings_nextn_ith(context_, row++);
    rows.states.emplace_back(state, state + width_);
  }
  for (; rows.states.size() > most_rows_; rows.first++) rows.states.pop_front();
}

}  // namespace llamaloop
