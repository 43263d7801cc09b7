#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <random>

#include "engine/runtime.h"
#include "engine/stepper.h"
#include "kernels/kernels.h"
#include "tiny_model.h"

namespace llamaloop::test {

inline const Levers kAllLevers{Reuse::kShared, true, true, 64 << 20};
inline const Levers kNoLevers{Reuse::kNone, false, false, 0};

inline Model load_tiny_model(const std::string& architecture, int context, const std::string& draft = "") {
  start_runtime(LLAMALOOP_RUNTIME_DIR, true);
  ModelOptions options;
  options.path = testing::TempDir() + "llamaloop-" + std::to_string(std::random_device()()) + ".gguf";
  options.context = context;
  options.use_gpu = false;
  options.use_head = true;
  write_tiny_model(options.path, architecture);
  if (!draft.empty()) write_tiny_model(options.draft_path = options.path + ".draft", draft);
  Model model(options, [](float) { return true; });
  std::error_code still_mapped;
  for (const std::string& path : {options.path, options.draft_path})
    std::filesystem::remove(path, still_mapped);
  return model;
}

// Digits and capitals, which no merge touches.
inline Tokens random_text(std::mt19937& random, size_t length) {
  Tokens tokens(length);
  for (Token& token : tokens) token = '0' + random() % 43;
  return tokens;
}

inline Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// A stepper on a tiny model that checks the cache after every step, and gathers each request's updates.
struct Rig {
  explicit Rig(const Levers& levers, const std::string& architecture = "llama", int context = 1024,
               const std::string& draft = "", const std::string& projector_path = "")
      : model(load_tiny_model(architecture, context, draft)),
        projector(projector_path.empty() ? nullptr : std::make_unique<Projector>(model, projector_path)),
        stepper(model, vocabulary, levers, projector.get()) {}

  ~Rig() { stepper.flush(); }

  // Greedy, with logprobs, and never ending early.
  static Request request(Tokens prompt, size_t max_tokens) {
    Request request;
    request.prompt = std::move(prompt);
    request.max_tokens = max_tokens;
    request.top_logprobs = 2;
    request.sampling.logit_bias = {{kEnd, -100}};
    return request;
  }

  RequestId submit(Request request) {
    request.id = ++last_id;
    stepper.submit(std::move(request));
    return last_id;
  }

  bool step() {
    const bool worked = stepper.step();
    const std::vector<Update> updates = stepper.take_updates();
    const bool is_tidying = stepper.tidy();
    EXPECT_TRUE(stepper.is_consistent());
    for (const Update& update : updates) {
      Update& all = replies[update.id];
      EXPECT_FALSE(all.finish) << "an update came after the last";
      Update merged = update;
      merged.tokens = all.tokens + update.tokens;
      merged.logprobs.insert(merged.logprobs.begin(), all.logprobs.begin(), all.logprobs.end());
      all = std::move(merged);
    }
    return worked || is_tidying || !updates.empty();
  }

  void drain() {
    while (step()) {
    }
  }

  const Update& run(Request request) {
    const RequestId id = submit(std::move(request));
    drain();
    return replies[id];
  }

  Model model;
  Vocabulary vocabulary{model.vocab()};
  GrammarCompiler compiler{vocabulary};
  std::unique_ptr<Projector> projector;
  Stepper stepper;
  std::map<RequestId, Update> replies;
  RequestId last_id = 0;
};

// The same tokens and logprobs. Without our kernels, logprobs differ by rounding, and greedy replies may part
// where two tokens tie.
inline void expect_same_reply(const Update& actual, const Update& reference) {
  const float rounding = kernels::are_exact() ? 0 : 0.05f;
  ASSERT_EQ(actual.error, "");
  ASSERT_LE(actual.tokens.size(), reference.tokens.size());
  for (size_t i = 0; i < actual.tokens.size(); i++) {
    ASSERT_NEAR(actual.logprobs[i].chosen, reference.logprobs[i].chosen, rounding) << "at token " << i;
    if (rounding > 0 && actual.tokens[i] != reference.tokens[i]) return;
    ASSERT_EQ(actual.tokens[i], reference.tokens[i]);
    ASSERT_NEAR(actual.logprobs[i].top[1].score, reference.logprobs[i].top[1].score, rounding)
        << "at token " << i;
  }
  if (actual.finish != Finish::kCancelled) {
    EXPECT_EQ(actual.tokens.size(), reference.tokens.size());
  }
}

}  // namespace llamaloop::test
