#include "engine/batch.h"

#include <optional>
#include <stdexcept>

#include "engine/cpu_turn.h"
#include "engine/runtime.h"

namespace llamaloop {

int Batch::add(Token token, size_t position, int slot, bool wants_output, const float* hidden) {
  hidden_.insert(hidden_.end(), hidden, hidden + hidden_width_);
  const int row = batch_.n_tokens++;
  batch_.token[row] = token;
  batch_.pos[row] = static_cast<llama_pos>(position);
  batch_.n_seq_id[row] = 1;
  batch_.seq_id[row][0] = slot;
  batch_.logits[row] = wants_output;
  return row;
}

double Batch::run(const Model& model, llama_context* context) {
  llama_batch batch = batch_;
  if (hidden_width_ > 0) batch.embd = hidden_.data();
  return run_batch(model, context, batch);
}

double run_batch(const Model& model, llama_context* context, const llama_batch& batch) {
  std::optional<CpuTurn> turn;
  if (model.gpu_layers == 0) turn.emplace();
  const auto start = Clock::now();
  const int threads = model.free_cores.begin_batch(start);
  llama_set_n_threads(context, threads, threads);
  if (llama_decode(context, batch) != 0) throw std::runtime_error("decoding failed: " + take_logged_error());
  llama_synchronize(context);
  model.free_cores.end_batch(Clock::now());
  return milliseconds_since(start);
}

}  // namespace llamaloop
