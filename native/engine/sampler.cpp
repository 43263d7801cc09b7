#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <unordered_set>

namespace llamaloop {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
// A token this far below the best has a weight under 1e-9.
constexpr float kNegligibleGap = 21;
// Outweighs any logit and bias, and still leaves a float the digits to rank avoided tokens.
constexpr float kAvoidance = 1e4;
constexpr size_t kRivalsOfPrediction = 8;

bool ranks_higher(const ScoredToken& a, const ScoredToken& b) {
  return a.score != b.score ? a.score > b.score : a.token < b.token;
}

// Calls `visit` for allowed tokens that score above `floor`, which `visit` may raise. Most blocks of
// 32 have none, and that test vectorises.
template <class Visit>
void scan(const float* logits, int size, const uint32_t* allowed, const float& floor, Visit visit) {
  for (int start = 0; start < size; start += 32) {
    const uint32_t bits = allowed ? allowed[start / 32] : ~0u;
    if (bits == 0) continue;
    const int count = std::min(32, size - start);
    const float least = floor;
    int above = 0;
    for (int i = 0; i < count; i++) above += logits[start + i] > least;
    for (int i = 0; above > 0 && i < count; i++) {
      if ((bits >> i & 1) && logits[start + i] > floor) visit(ScoredToken{start + i, logits[start + i]});
    }
  }
}

// Keeps the tokens whose surprise is closest to the average, up to this share of the probability, best first.
void keep_typical(std::vector<ScoredToken>& candidates, float best, float share) {
  double total = 0, mean = 0, kept = 0;
  for (const ScoredToken& candidate : candidates) total += std::exp(candidate.score - best);
  for (const ScoredToken& candidate : candidates)
    mean += std::exp(candidate.score - best) / total * candidate.score;
  std::stable_sort(candidates.begin(), candidates.end(), [&](const ScoredToken& a, const ScoredToken& b) {
    return std::abs(a.score - mean) < std::abs(b.score - mean);
  });
  size_t count = 0;
  while (count < candidates.size() && kept <= share * total)
    kept += std::exp(candidates[count++].score - best);
  candidates.resize(count);
  std::sort(candidates.begin(), candidates.end(), ranks_higher);
}

// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

double gumbel_noise(uint64_t bits) { return -std::log(-std::log(((bits >> 12) + 0.5) * 0x1p-52)); }

}  // namespace

std::vector<ScoredToken> best_tokens(const float* logits, int size, const uint32_t* allowed, size_t count) {
  std::vector<ScoredToken> heap;
  if (count == 0) return heap;
  float floor = kNever;
  scan(logits, size, allowed, floor, [&](ScoredToken candidate) {
    if (heap.size() == count) {
      std::pop_heap(heap.begin(), heap.end(), ranks_higher);
      heap.pop_back();
    }
    heap.push_back(candidate);
    std::push_heap(heap.begin(), heap.end(), ranks_higher);
    if (heap.size() == count) floor = heap.front().score;
  });
  std::sort_heap(heap.begin(), heap.end(), ranks_higher);
  return heap;
}

float log_normalizer(const float* logits, int size) {
  const float most = *std::max_element(logits, logits + size);
  double sum = 0;
  for (int i = 0; i < size; i++) sum += std::exp(logits[i] - most);
  return most + static_cast<float>(std::log(sum));
}

Sampler::Sampler(Sampling settings, const Tokens& suppressed) : settings_(std::move(settings)) {
  for (Token token : suppressed) settings_.logit_bias.emplace_back(token, kNever);
}

const float* Sampler::adjusted(const float* logits, int size, const Tokens& history, uint64_t position) {
  const Sampling& s = settings_;
  const bool avoids = position == 0 && !s.avoided_first.empty();
  if (!avoids && s.logit_bias.empty() && s.repeat_penalty == 1 && s.presence_penalty == 0 &&
      s.frequency_penalty == 0) {
    return logits;
  }
  scratch_.assign(logits, logits + size);
  for (const auto& [token, bias] : s.logit_bias) scratch_[token] += bias;
  const size_t window = std::min<size_t>(s.repeat_window, history.size());
  for (Token token : std::unordered_set<Token>(history.end() - window, history.end())) {
    if (token >= 0) scratch_[token] *= scratch_[token] > 0 ? 1 / s.repeat_penalty : s.repeat_penalty;
  }
  for (const auto& [token, count] : counts_) {
    scratch_[token] -= s.presence_penalty + s.frequency_penalty * count;
  }
  if (avoids) {
    for (Token token : s.avoided_first) scratch_[token] -= kAvoidance;
  }
  return scratch_.data();
}

// The highest score is the sample. Each token draws its own noise (the Gumbel-max trick), so a drafter with
// similar logits picks the same token, which one draw over the cumulative odds would seldom give.
std::vector<ScoredToken> Sampler::contenders(const float* logits, int size, const uint32_t* allowed,
                                             uint64_t position, size_t count_if_greedy) const {
  const Sampling& s = settings_;
  const bool greedy = s.temperature <= 0;
  std::vector<ScoredToken> candidates =
      best_tokens(logits, size, allowed, greedy ? count_if_greedy : std::max(s.top_k, 1));
  if (candidates.empty()) throw std::runtime_error("no token can come next");
  if (greedy) return candidates;
  ScoredToken best = candidates[0];

  if (s.top_k == 0) {
    const float floor = best.score - kNegligibleGap * std::max(s.temperature, 1.0f);
    candidates.clear();
    scan(logits, size, allowed, floor, [&](ScoredToken candidate) { candidates.push_back(candidate); });
    if (s.top_p < 1 || s.min_p > 0) std::sort(candidates.begin(), candidates.end(), ranks_higher);
  }

  if (s.typical_p < 1) {
    keep_typical(candidates, best.score, s.typical_p);
    best = candidates[0];
  }

  // As in llama.cpp, top_p and min_p look at probabilities from before the temperature.
  if (s.top_p < 1 || s.min_p > 0) {
    double total = 0, kept = 0;
    for (const ScoredToken& candidate : candidates) total += std::exp(candidate.score - best.score);
    size_t count = 0;
    for (; count < candidates.size(); count++) {
      const double weight = std::exp(candidates[count].score - best.score);
      if (count > 0 && (kept >= s.top_p * total || weight < s.min_p)) break;
      kept += weight;
    }
    candidates.resize(count);
  }

  const uint64_t stream = mix(mix(s.seed) + position);
  for (ScoredToken& candidate : candidates)
    candidate.score += s.temperature * gumbel_noise(mix(stream + candidate.token));
  return candidates;
}

Token Sampler::sample(const float* logits, int size, const uint32_t* allowed, const Tokens& history) {
  const auto all = contenders(adjusted(logits, size, history, position_), size, allowed, position_, 1);
  return std::min_element(all.begin(), all.end(), ranks_higher)->token;
}

ScoredToken Sampler::predict(const float* logits, int size, const uint32_t* allowed, const Tokens& history,
                             size_t ahead) {
  const uint64_t position = position_ + ahead;
  const auto all =
      contenders(adjusted(logits, size, history, position), size, allowed, position, kRivalsOfPrediction);
  const ScoredToken best = *std::min_element(all.begin(), all.end(), ranks_higher);
  float total = 0;
  for (const ScoredToken& rival : all) total += std::exp(rival.score - best.score);
  return {best.token, 1 / total};
}

void Sampler::record(Token token) {
  counts_[token]++;
  position_++;
}

}  // namespace llamaloop
