// The parts of the engine that need no model.

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "engine/cache/ram_tier.h"
#include "engine/fit.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"

namespace llamaloop {
namespace {

// Probabilities 0.5, 0.3, 0.15 and 0.05.
const std::vector<float> kLogits{std::log(10.f), std::log(6.f), std::log(3.f), std::log(1.f)};

void expect_shares(Sampling settings, std::vector<double> expected, const uint32_t* allowed = nullptr) {
  constexpr int kDraws = 6000;
  std::vector<double> shares(4);
  for (settings.seed = 0; settings.seed < kDraws; settings.seed++) {
    shares[Sampler(settings).sample(kLogits.data(), 4, allowed, {})] += 1.0 / kDraws;
  }
  for (int i = 0; i < 4; i++)
    EXPECT_NEAR(shares[i], expected[i], expected[i] == 0 ? 0 : 0.025) << "token " << i;
}

Sampling at_temperature(float temperature, int top_k = 0, float top_p = 1, float min_p = 0) {
  Sampling settings;
  settings.temperature = temperature;
  settings.top_k = top_k;
  settings.top_p = top_p;
  settings.min_p = min_p;
  return settings;
}

TEST(Sampler, DrawsFromTheTruncatedDistribution) {
  const uint32_t odd_tokens = 0b1010;
  expect_shares(at_temperature(0), {1, 0, 0, 0});
  expect_shares(at_temperature(1), {0.5, 0.3, 0.15, 0.05});
  expect_shares(at_temperature(0.5), {100 / 146., 36 / 146., 9 / 146., 1 / 146.});
  expect_shares(at_temperature(1, 2), {0.625, 0.375, 0, 0});
  expect_shares(at_temperature(1, 0, 0.9f), {10 / 19., 6 / 19., 3 / 19., 0});
  expect_shares(at_temperature(1, 0, 0), {1, 0, 0, 0});
  expect_shares(at_temperature(1, 0, 1, 0.5f), {0.625, 0.375, 0, 0});
  expect_shares(at_temperature(1, 2), {0, 6 / 7., 0, 1 / 7.}, &odd_tokens);
}

TEST(Sampler, AppliesBiasAndPenalties) {
  const auto after = [](const Tokens& reply, auto change, const Tokens& history = {}) {
    Sampling settings;
    change(settings);
    Sampler sampler(settings);
    for (Token token : reply) sampler.record(token);
    return sampler.sample(kLogits.data(), 4, nullptr, history);
  };
  EXPECT_EQ(after({}, [](Sampling& s) { s.logit_bias = {{3, 5}}; }), 3);
  EXPECT_EQ(after({0, 0}, [](Sampling& s) { s.presence_penalty = 0.4f; }), 0);
  EXPECT_EQ(after({0}, [](Sampling& s) { s.presence_penalty = 0.6f; }), 1);
  EXPECT_EQ(after({0, 0}, [](Sampling& s) { s.frequency_penalty = 0.4f; }), 1);
  EXPECT_EQ(after({}, [](Sampling& s) { s.repeat_penalty = 1.5f; }, {0}), 1);
  EXPECT_EQ(after({}, [](Sampling& s) { s.repeat_penalty = 1.5f, s.repeat_window = 1; }, {0, 3}), 0);
}

TEST(Sampler, AvoidsFirstTokensUnlessNothingElseIsAllowed) {
  Sampling settings;
  settings.avoided_first = {0, 1};
  Sampler sampler(settings);
  const uint32_t only_avoided = 0b11;
  EXPECT_EQ(sampler.sample(kLogits.data(), 4, nullptr, {}), 2);
  EXPECT_EQ(sampler.sample(kLogits.data(), 4, &only_avoided, {}), 0);
  sampler.record(2);
  EXPECT_EQ(sampler.sample(kLogits.data(), 4, nullptr, {}), 0);
}

TEST(Sampler, RefusesWhenNothingIsAllowed) {
  const uint32_t nothing = 0;
  EXPECT_THROW(Sampler({}).sample(kLogits.data(), 4, &nothing, {}), std::runtime_error);
}

TEST(Scheduler, KeepsWithinItsLimitsAndStarvesNobody) {
  std::mt19937 random(1);
  for (int round = 0; round < 3000; round++) {
    std::vector<Demand> demands(1 + random() % 32);
    for (Demand& demand : demands) {
      demand.is_streaming = random() % 2;
      demand.pending = 1 + random() % (demand.is_streaming ? 8 : 3000);
    }
    const size_t prefill_tokens = 4 + random() % 600;
    const std::vector<size_t> grants = plan_step(demands, 512, prefill_tokens);
    size_t tokens = 0, prefill = 0;
    bool is_oldest_prompt = true;
    std::vector<Bid> bids;
    for (size_t i = 0; i < demands.size(); i++) {
      const bool is_whole = grants[i] == demands[i].pending;
      ASSERT_LE(grants[i], demands[i].pending);
      ASSERT_TRUE(is_whole || !demands[i].is_streaming);
      if (!demands[i].is_streaming && std::exchange(is_oldest_prompt, false)) {
        ASSERT_GT(grants[i], 0u);
      }
      tokens += grants[i];
      prefill += demands[i].is_streaming ? 0 : grants[i];
      if (!is_whole) continue;
      Bid& bid = bids.emplace_back(Bid{grants[i], {}});
      for (double chance = 1; random() % 8;) bid.runs.push_back({1 + random() % 9, chance *= 0.97});
    }
    ASSERT_LE(prefill, prefill_tokens);

    const Purchase purchase = buy_drafts(bids, {tokens, 512, 64}, StepCost());
    size_t rows = bids.size();
    for (size_t i = 0; i < bids.size(); i++) {
      rows += purchase.runs[i];
      for (size_t run = 0; run < purchase.runs[i]; run++) tokens += bids[i].runs.at(run).tokens;
    }
    ASSERT_LE(tokens, 512u);
    ASSERT_LE(rows, 64u);
  }
}

TEST(Scheduler, LetsAShortPromptPassALongOne) {
  EXPECT_EQ(plan_step({{4000, false}, {3000, false}, {20, false}}, 512, 64)[2], 20u);
}

// After steps without drafts, on a machine where each token after the first adds this share.
StepCost cost_with(double extra_share) {
  StepCost cost;
  for (int step = 0; step < 500; step++) {
    const size_t tokens = 1 << step % 7;
    cost.observe(tokens, 10 * (1 + extra_share * (tokens - 1)));
    cost.note_decisions(1, cost.of(1));
  }
  return cost;
}

size_t runs_bought(const Bid& bid, const StepCost& cost) {
  return buy_drafts({bid}, {bid.known, 512, 64}, cost).runs[0];
}

TEST(Scheduler, DraftsOnlyAsFarAsItPays) {
  const Bid bid{1, {{1, 0.8}, {1, 0.6}, {1, 0.15}, {1, 0.1}}};
  EXPECT_EQ(runs_bought(bid, cost_with(0.01)), 4u);
  EXPECT_EQ(runs_bought(bid, cost_with(0.25)), 2u);
  EXPECT_EQ(runs_bought(bid, cost_with(0.95)), 0u);
}

TEST(Scheduler, WeighsAGuessByTheForcedTextThatItRisksAndWhatItLeadsTo) {
  const StepCost cost = cost_with(0.25);
  EXPECT_EQ(runs_bought({1, {{1, 0.6}}}, cost), 1u);
  EXPECT_EQ(runs_bought({1, {{12, 0.6}}}, cost), 0u);
  EXPECT_EQ(runs_bought({1, {{12, 0.6}, {1, 0.59}, {1, 0.58}, {1, 0.57}}}, cost), 4u);
}

TEST(Scheduler, CountsTheTokensThatAWrongDraftMakesAHybridEvaluateAgain) {
  const StepCost cost = cost_with(0.1);
  Bid bid{30, {{1, 0.6}, {1, 0.4}}};
  for (const size_t rollback_tokens : {0, 1, 2}) {
    bid.rollback_tokens = rollback_tokens;
    EXPECT_EQ(runs_bought(bid, cost), rollback_tokens);
  }
}

TEST(StepCost, LearnsWhatBatchesCostAndForgetsAStall) {
  for (const double share : {0.02, 0.25, 0.6})
    EXPECT_NEAR(cost_with(share).of(8) / cost_with(share).of(1), 1 + 7 * share, 0.1 * (1 + 7 * share));
  StepCost cost;
  for (const double warming_up : {400, 30, 10, 10}) cost.observe(1, warming_up);
  cost.observe(2, 5000);
  for (int step = 0; step < 100; step++) cost.observe(1, 10);
  EXPECT_LT(cost.of(2) / cost.of(1), 1.5);
}

TEST(StepCost, SizesPrefillByTime) {
  StepCost cost;
  cost.observe(100, 1000);
  EXPECT_NEAR(cost.prefill_budget(true), 30, 6);
  EXPECT_GT(cost.prefill_budget(false), 150u);
}

TEST(Sampler, IsPredictedFromSimilarLogitsInAnotherOrder) {
  const float own[] = {1.0f, 0.9f, 0.8f, 0.7f}, drafter[] = {0.7f, 0.8f, 0.9f, 1.0f};
  Sampling settings = at_temperature(1, 4);
  int hits = 0;
  for (settings.seed = 0; settings.seed < 1000; settings.seed++) {
    Sampler sampler(settings);
    const Token predicted = sampler.predict(drafter, 4, nullptr, {}, 1).token;
    sampler.record(0);
    hits += predicted == sampler.sample(own, 4, nullptr, {});
  }
  EXPECT_GT(hits, 850);
}

TEST(Sampler, KeepsOnlyTypicalTokens) {
  // The average surprise is 1.75 bits, so the second token is the most typical.
  const float logits[] = {std::log(0.5f), std::log(0.25f), std::log(0.125f), std::log(0.125f)};
  Sampling settings;
  settings.temperature = 1;
  settings.typical_p = 0.2f;
  for (settings.seed = 0; settings.seed < 20; settings.seed++)
    EXPECT_EQ(Sampler(settings).sample(logits, 4, nullptr, {}), 1);
}

TEST(RamTier, StoresAPrefixOnceAndDropsTheEndOfTheOldestText) {
  const Tokens old_text(600, 1), new_text(600, 2);
  const Chain old_chain({}, old_text), new_chain({}, new_text);
  const auto cells = [](const Chain& chain, size_t end) { return chain.block(Block::Kind::kCells, end); };
  const auto save = [] { return std::make_shared<State>(100); };
  const UseTime now = UseTime::clock::now();
  RamTier ram(400);
  for (size_t end : {256, 300, 512, 600}) EXPECT_TRUE(ram.keep(cells(old_chain, end), now, save));
  EXPECT_FALSE(ram.keep(cells(old_chain, 400), now, save));
  EXPECT_EQ(ram.bytes(), 300u);
  for (size_t end : {256, 512}) ram.keep(cells(new_chain, end), now + std::chrono::seconds(1), save);
  EXPECT_EQ(ram.bytes(), 400u);
  EXPECT_TRUE(ram.has(cells(old_chain, 512)));
  EXPECT_FALSE(ram.has(cells(old_chain, 600)));
}

TEST(Fit, FollowsTheMachine) {
  constexpr uint64_t kGib = 1ull << 30;
  Footprint model;
  model.weight_bytes = 4 * kGib;
  model.cache_bytes_per_token = 128 << 10;
  model.layers = 31;
  model.trained_context = 131072;
  EXPECT_EQ(fit_model(model, 0, 64 * kGib, 0).context, 131072);
  EXPECT_EQ(fit_model(model, 0, 16 * kGib, 0).context, 73728);
  EXPECT_EQ(fit_model(model, 0, 64 * kGib, 0).gpu_layers, 0);
  EXPECT_EQ(fit_model(model, 0, 6 * kGib, 0).context, 12288);
  EXPECT_EQ(fit_model(model, 50000, 6 * kGib, 0).context, 50000);
  EXPECT_EQ(fit_model(model, 0, 64 * kGib, 8 * kGib).context, 24576);
  EXPECT_EQ(fit_model(model, 0, 64 * kGib, 8 * kGib).gpu_layers, 32);
  EXPECT_EQ(fit_model(model, 8192, 64 * kGib, 4 * kGib).gpu_layers, 19);
}

}  // namespace
}  // namespace llamaloop
