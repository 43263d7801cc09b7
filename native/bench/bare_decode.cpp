// The least that generating can cost: llama_decode and an argmax, with no engine around them.
// Usage: bare-decode MODEL THREADS. For each line "PROMPT_TOKENS STEPS" it prints tokens a second.

#include <algorithm>
#include <iostream>

#include "engine/cache/kv.h"
#include "engine/runtime.h"
#include "engine/sampler.h"

int main(int argc, char** argv) {
  using namespace llamaloop;
  if (argc != 3) return 2;
  start_runtime(LLAMALOOP_RUNTIME_DIR, true);
  ModelOptions options;
  options.path = argv[1];
  options.threads = std::stoi(argv[2]);
  options.context = 2048;
  const Model model(options, [](float) { return true; });
  const int vocabulary = llama_vocab_n_tokens(model.vocab());

  for (int prompt_tokens, steps; std::cin >> prompt_tokens >> steps;) {
    Kv::forget_all(model);
    Tokens batch(prompt_tokens, 100);
    Clock::time_point start;
    for (int step = 0; step <= steps; step++) {
      if (llama_decode(model.context(), llama_batch_get_one(batch.data(), static_cast<int>(batch.size()))) !=
          0)
        return 1;
      batch = {best_tokens(llama_get_logits_ith(model.context(), -1), vocabulary, nullptr, 1)[0].token};
      if (step == 0) start = Clock::now();
    }
    std::cout << steps * 1000 / milliseconds_since(start) << std::endl;
  }
}
