#include "runner.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "kernels.h"

namespace llamaloop::kernels {
namespace {

constexpr int kBatch = 512;
// Up to this size a batch stands for drafts, which need the logits of every token.
constexpr int kLargestDraft = 32;

}  // namespace

Runner::Runner(const std::string& path, int threads, int cells) {
  llama_model_params model_params = llama_model_default_params();
  ggml_backend_dev_t no_gpus[] = {nullptr};
  model_params.devices = no_gpus;
  configure(model_params);
  const double began = omp_get_wtime();
  model_.reset(llama_model_load_from_file(path.c_str(), model_params));
  load_seconds_ = omp_get_wtime() - began;
  if (!model_) throw std::runtime_error("cannot load " + path);

  llama_context_params params = llama_context_default_params();
  params.n_ctx = cells;
  params.n_batch = params.n_ubatch = kBatch;
  params.n_seq_max = 2;
  params.kv_unified = true;
  params.n_threads = params.n_threads_batch = threads;
  configure(params);
  context_.reset(llama_init_from_model(model_.get(), params));
  if (!context_) throw std::runtime_error("cannot create a context");
}

void Runner::decode(const llama_token* tokens, int count, int position, int sequence, bool all_logits) {
  std::vector<llama_pos> positions(count);
  std::iota(positions.begin(), positions.end(), position);
  std::vector<int32_t> ones(count, 1);
  std::vector<llama_seq_id*> sequences(count, &sequence);
  std::vector<int8_t> logits(count, all_logits);
  logits.back() = true;
  const llama_batch batch{count,        const_cast<llama_token*>(tokens),
                          nullptr,      positions.data(),
                          ones.data(),  sequences.data(),
                          logits.data()};
  if (llama_decode(context_.get(), batch) != 0) throw std::runtime_error("decoding failed");
}

// Restores one short state again and again, into fresh cells each time. The copies repeat their positions,
// which changes nothing in the work of attending to them. Returns the next position.
int Runner::fill_cache(int depth) {
  constexpr int kPiece = 8, kScratch = 1;
  if (depth % kPiece != 0) throw std::runtime_error("a depth must be a multiple of 8");
  llama_memory_t memory = llama_get_memory(context_.get());
  llama_memory_clear(memory, false);
  const llama_token tokens[kPiece] = {11, 12, 13, 14, 15, 16, 17, 18};
  decode(tokens, kPiece, 0, kScratch, false);  // also the warm-up
  std::vector<uint8_t> state(llama_state_seq_get_size(context_.get(), kScratch));
  llama_state_seq_get_data(context_.get(), state.data(), state.size(), kScratch);
  for (int filled = 0; filled < depth; filled += kPiece) {
    if (!llama_state_seq_set_data(context_.get(), state.data(), state.size(), kScratch)) {
      throw std::runtime_error("cannot restore a state");
    }
    llama_memory_seq_cp(memory, kScratch, 0, -1, -1);
  }
  llama_memory_seq_rm(memory, kScratch, -1, -1);
  return depth > 0 ? kPiece : 0;
}

double Runner::tokens_per_second(int count, int depth) {
  const int position = fill_cache(depth);
  std::vector<llama_token> tokens(count);
  for (int i = 0; i < count; ++i)
    tokens[i] = i * 7919LL % llama_vocab_n_tokens(llama_model_get_vocab(model_.get()));
  constexpr auto kPartial = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
  std::vector<uint8_t> checkpoint;
  if (llama_model_is_hybrid(model_.get()) || llama_model_is_recurrent(model_.get())) {
    checkpoint.resize(llama_state_seq_get_size_ext(context_.get(), 0, kPartial));
    llama_state_seq_get_data_ext(context_.get(), checkpoint.data(), checkpoint.size(), 0, kPartial);
  }
  std::vector<double> times;
  while (std::accumulate(times.begin(), times.end(), 0.0) < 1) {
    const double began = omp_get_wtime();
    for (int done = 0; done < count; done += kBatch) {
      decode(&tokens[done], std::min(kBatch, count - done), position + done, 0, count <= kLargestDraft);
    }
    times.push_back(omp_get_wtime() - began);
    // A recurrent state cannot be cut back.
    if (!checkpoint.empty())
      llama_state_seq_set_data_ext(context_.get(), checkpoint.data(), checkpoint.size(), 0, kPartial);
    llama_memory_seq_rm(llama_get_memory(context_.get()), 0, position, -1);
  }
  std::sort(times.begin(), times.end());
  return count / times[(times.size() - 1) / 2];
}

std::vector<llama_token> Runner::tokenize(const std::string& text, int least) const {
  std::vector<llama_token> tokens(text.size() + 2);
  const llama_vocab* vocabulary = llama_model_get_vocab(model_.get());
  if (llama_tokenize(vocabulary, text.data(), text.size(), tokens.data(), tokens.size(), true, false) < least)
    throw std::runtime_error("the text is too short");
  return tokens;
}

// For each token of one batch, then for each of the vocabulary.
std::vector<double> Runner::predict(const llama_token* tokens, int position) {
  decode(tokens, kBatch, position, 0, true);
  const int size = llama_vocab_n_tokens(llama_model_get_vocab(model_.get()));
  std::vector<double> logs;
  for (int i = 0; i < kBatch; ++i) {
    const float* logits = llama_get_logits_ith(context_.get(), i);
    const float top = *std::max_element(logits, logits + size);
    double total = 0;
    for (int token = 0; token < size; ++token) total += std::exp(logits[token] - top);
    for (int token = 0; token < size; ++token) logs.push_back(logits[token] - top - std::log(total));
  }
  return logs;
}

std::vector<double> Runner::log_probabilities(const std::string& text, int depth) {
  const std::vector<llama_token> tokens = tokenize(text, depth + kBatch);
  for (int done = 0; done < depth; done += kBatch)
    decode(&tokens[done], std::min(kBatch, depth - done), done, 0, false);
  return predict(&tokens[depth], depth);
}

double Runner::perplexity(const std::string& text, int windows) {
  const std::vector<llama_token> tokens = tokenize(text, windows * kBatch + 1);
  double surprise = 0;
  for (int first = 0; first < windows * kBatch; first += kBatch) {
    llama_memory_clear(llama_get_memory(context_.get()), false);
    const std::vector<double> logs = predict(&tokens[first], 0);
    for (int i = 0; i < kBatch; ++i) surprise -= logs[logs.size() / kBatch * i + tokens[first + i + 1]];
  }
  return std::exp(surprise / (windows * kBatch));
}

}  // namespace llamaloop::kernels
