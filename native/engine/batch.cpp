#include "engine/batch.h"

#include <condition_variable>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "engine/runtime.h"

namespace llamaloop {
namespace {

// Each model's threads fill the machine and spin while they wait for each other, so two models
// computing at once would both crawl. They take turns, first come, first served.
class CpuTurn {
 public:
  CpuTurn() {
    std::unique_lock lock(line().mutex);
    const uint64_t ticket = line().issued++;
    line().advanced.wait(lock, [&] { return line().served == ticket; });
  }
  ~CpuTurn() {
    const std::lock_guard lock(line().mutex);
    line().served++;
    line().advanced.notify_all();
  }

 private:
  struct Line {
    std::mutex mutex;
    std::condition_variable advanced;
    uint64_t issued = 0, served = 0;
  };
  // Never destroyed: a worker's engine may still be running when the process exits.
  static Line& line() {
    static Line* const shared = new Line;
    return *shared;
  }
};

}  // namespace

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
  std::optional<CpuTurn> turn;
  if (model.gpu_layers == 0) turn.emplace();
  const auto start = Clock::now();
  const int threads = model.free_cores.begin_batch(start);
  llama_set_n_threads(context, threads, threads);
  llama_batch batch = batch_;
  if (hidden_width_ > 0) batch.embd = hidden_.data();
  if (llama_decode(context, batch) != 0) throw std::runtime_error("decoding failed: " + take_logged_error());
  llama_synchronize(context);
  model.free_cores.end_batch(Clock::now());
  return milliseconds_since(start);
}

}  // namespace llamaloop
