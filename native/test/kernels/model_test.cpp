// Whole models through llama.cpp. Installing is for good, so the stock results are taken first.
#include <unistd.h>

#include <future>

#include "harness.h"
#include "kernels.h"
#include "llama-cpp.h"
#include "llama-ext.h"
#include "random_model.h"

namespace llamaloop::kernels {
namespace {

constexpr ModelShape kShape{2, 256, 512, 4, 2, 333};
constexpr int kSequences = 64;

struct Loaded {
  llama_model_ptr model;
  llama_context_ptr context;
};

Loaded load(const std::string& path, bool no_alloc = false) {
  llama_model_params model_params = llama_model_default_params();
  ggml_backend_dev_t no_gpus[] = {nullptr};
  model_params.devices = no_gpus;
  model_params.no_alloc = no_alloc;
  configure(model_params);
  llama_context_params params = llama_context_default_params();
  params.n_ctx = 1024;
  params.n_seq_max = kSequences;
  params.kv_unified = true;
  params.n_threads = params.n_threads_batch = 2;
  configure(params);
  Loaded loaded{llama_model_ptr(llama_model_load_from_file(path.c_str(), model_params)), nullptr};
  loaded.context.reset(llama_init_from_model(loaded.model.get(), params));
  return loaded;
}

// The logits of a prompt, of steps in which every sequence takes a token, and of a lone token.
std::vector<float> logits_of(const std::string& path) {
  const Loaded loaded = load(path);
  std::vector<float> logits;
  std::vector<int> lengths(kSequences);
  for (const auto& [tokens, sequences] :
       {std::pair{150, 1}, {kSequences, kSequences}, {kSequences, kSequences}, {1, 1}}) {
    llama_batch batch = llama_batch_init(tokens, 0, 1);
    for (int& i = batch.n_tokens; i < tokens; ++i) {
      const int sequence = i % sequences;
      batch.pos[i] = lengths[sequence]++;
      batch.token[i] = (batch.pos[i] * 31 + sequence) % kShape.vocabulary;
      batch.n_seq_id[i] = batch.logits[i] = 1;
      batch.seq_id[i][0] = sequence;
    }
    EXPECT_EQ(llama_decode(loaded.context.get(), batch), 0);
    const float* rows = llama_get_logits(loaded.context.get());
    logits.insert(logits.end(), rows, rows + tokens * kShape.vocabulary);
    llama_batch_free(batch);
  }
  return logits;
}

size_t packed_bytes(const Loaded& loaded) {
  for (const auto& [type, use] : llama_get_memory_breakdown(loaded.context.get())) {
    if (std::string(ggml_backend_buft_name(type)) == "CPU_PACKED") return use.model;
  }
  return 0;
}

class Model : public testing::Test {
 protected:
  struct File {
    std::string path;
    std::vector<float> stock_logits;
  };

  static void SetUpTestSuite() {
    load_ggml();
    for (TypeMix mix : kTypeMixes) {
      const std::string path = testing::TempDir() + "kernels-" + std::to_string(getpid()) + "-" +
                               std::to_string(files_.size()) + ".gguf";
      write_random_model(path, kShape, mix);
      files_.push_back({path, logits_of(path)});
    }
    EXPECT_EQ(instruction_set(), "");
    install(/*gpus_unused=*/true);
  }

  static void TearDownTestSuite() {
    for (const File& file : files_) std::remove(file.path.c_str());
  }

  void SetUp() override {
    if (!*native_instruction_sets()) GTEST_SKIP() << "this CPU has no kernels";
  }

  static inline std::vector<File> files_;
};

TEST_F(Model, InstallsTheFastestSetOnce) {
  const size_t devices = ggml_backend_dev_count();
  install();
  EXPECT_EQ(ggml_backend_dev_count(), devices);
  EXPECT_EQ(instruction_set(), (*native_instruction_sets())->name);
}

TEST_F(Model, MatchesStockWithSeveralModelsOnSeveralThreads) {
  std::vector<std::future<std::vector<float>>> runs;
  for (const File& file : files_) runs.push_back(std::async(std::launch::async, logits_of, file.path));
  for (size_t i = 0; i < runs.size(); ++i) {
    const double error = relative_error(runs[i].get(), files_[i].stock_logits);
    // A last-bit difference flips the rounding of some activations to 8 bits, in every layer.
    EXPECT_LT(error, 0.023);
    EXPECT_GT(error, 0) << "the kernels did not run";
  }
}

TEST_F(Model, MeasuresPackedWeightsWithoutAllocating) {
  if (!ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("llamaloop"))->device)
    GTEST_SKIP() << "AMX has the weights";
  for (const File& file : files_) {
    const size_t planned = packed_bytes(load(file.path, /*no_alloc=*/true));
    EXPECT_GT(planned, 0u);
    EXPECT_EQ(planned, packed_bytes(load(file.path)));
  }
}

}  // namespace
}  // namespace llamaloop::kernels
