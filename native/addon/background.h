#pragma once

#include <napi.h>

#include <functional>
#include <optional>

namespace llamaloop {

// Runs `work(report)` on the thread pool, and resolves with `settle(env, result)`.
template <class Work, class Settle>
class Task : public Napi::AsyncProgressWorker<float> {
 public:
  Task(Napi::Env env, Work work, Settle settle, Napi::Value on_progress)
      : AsyncProgressWorker(env), deferred(env), work_(std::move(work)), settle_(std::move(settle)) {
    if (!on_progress.IsEmpty() && on_progress.IsFunction())
      on_progress_.Reset(on_progress.As<Napi::Function>(), 1);
  }
  Napi::Promise::Deferred deferred;

 private:
  using Report = std::function<void(float)>;

  void Execute(const ExecutionProgress& progress) override {
    result_.emplace(work_(Report([&](float done) { progress.Send(&done, 1); })));
  }
  void OnProgress(const float* done, size_t count) override {
    if (count > 0 && !on_progress_.IsEmpty()) on_progress_.Call({Napi::Number::New(Env(), *done)});
  }
  void OnOK() override { deferred.Resolve(settle_(Env(), std::move(*result_))); }
  void OnError(const Napi::Error& error) override { deferred.Reject(error.Value()); }

  Work work_;
  Settle settle_;
  Napi::FunctionReference on_progress_;
  std::optional<std::invoke_result_t<Work, Report>> result_;
};

template <class Work, class Settle>
Napi::Value in_background(Napi::Env env, Work work, Settle settle, Napi::Value on_progress = {}) {
  auto* task = new Task(env, std::move(work), std::move(settle), on_progress);  // deletes itself
  const Napi::Promise promise = task->deferred.Promise();
  task->Queue();
  return promise;
}

inline Napi::Value nothing(Napi::Env env, bool) { return env.Undefined(); }

}  // namespace llamaloop
