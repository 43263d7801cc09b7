#include "engine/engine.h"

namespace llamaloop {

Engine::Engine(const Model& model, const Vocabulary& vocabulary, const Levers& levers, Listener listener,
               Projector* projector)
    : stepper_(model, vocabulary, levers, projector),
      listener_(std::move(listener)),
      thread_(&Engine::run, this) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Engine::post(Command command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
  }
  wake_.notify_one();
}

Load Engine::load() const {
  const std::lock_guard lock(mutex_);
  return load_;
}

void Engine::run() {
  for (bool is_busy = false, is_closing = false; !is_closing;) {
    std::vector<Command> commands;
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return is_busy || closing_ || !commands_.empty(); });
      commands.swap(commands_);
      is_closing = closing_;
    }
    // What fails outside any one request's work ends those that are running, and not the process.
    const auto guarded = [&](const auto& work) {
      try {
        work();
      } catch (const std::exception& error) {
        stepper_.finish_all(Finish::kError, error.what());
        is_busy = publish();
      }
    };
    for (const Command& command : commands) guarded([&] { command(stepper_); });
    guarded([&] {
      if (is_closing) stepper_.finish_all(Finish::kCancelled);
      // Cancelled requests give up their slots before the step, which may be long.
      if (is_closing || !commands.empty()) publish();
      is_busy = stepper_.step();
      is_busy |= publish();
      is_busy |= stepper_.tidy();
      if (is_closing) stepper_.flush();
    });
  }
}

bool Engine::publish() {
  std::vector<Update> updates = stepper_.take_updates();
  {
    const std::lock_guard lock(mutex_);
    load_ = stepper_.load();
  }
  if (updates.empty()) return false;
  listener_(std::move(updates));
  return true;
}

}  // namespace llamaloop
