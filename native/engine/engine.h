#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "engine/stepper.h"

namespace llamaloop {

// The one thread that uses a model's context. Commands take effect between steps.
class Engine {
 public:
  using Command = std::function<void(Stepper&)>;
  // Called on the engine's thread, at most twice a step. It must not block.
  using Listener = std::function<void(std::vector<Update>)>;

  Engine(const Model& model, const Vocabulary& vocabulary, const Levers& levers, Listener listener,
         Projector* projector = nullptr);
  // Cancels what is running, reports that, writes what belongs on disk, and joins the thread.
  ~Engine();

  void post(Command command);
  Load load() const;

 private:
  void run();
  bool publish();

  Stepper stepper_;
  Listener listener_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Command> commands_;
  bool closing_ = false;
  Load load_;
  std::thread thread_;  // last, so that it starts with everything else in place
};

}  // namespace llamaloop
