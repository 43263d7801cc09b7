#include "rig.h"

namespace llamaloop::test {
namespace {

class EveryKindOfMemory : public testing::TestWithParam<std::string> {
 protected:
  // The first 200 tokens stand for a system prompt, and the last 4 for a generation prompt.
  Request turn(const Tokens& rest, size_t max_tokens = 8) {
    Request request = Rig::request(system + rest, max_tokens);
    request.checkpoints = {system.size(), request.prompt.size() - 4};
    return request;
  }
  void expect_fresh_result(const Update& reply, const Request& request) {
    expect_same_reply(reply, reference.run(request));
  }

  std::mt19937 random{1};
  Tokens system = random_text(random, 200);
  Rig rig{kAllLevers, GetParam()};
  Rig reference{kNoLevers, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, EveryKindOfMemory, testing::Values("llama", "gemma3", "mamba", "lfm2"),
                         [](const auto& info) { return info.param; });

TEST_P(EveryKindOfMemory, IsRecognised) {
  const std::map<std::string, Rewind> kinds{{"llama", Rewind::kAnywhere},
                                            {"gemma3", Rewind::kLastBatch},
                                            {"mamba", Rewind::kNever},
                                            {"lfm2", Rewind::kNever}};
  EXPECT_EQ(rig.model.rewind, kinds.at(GetParam()));
}

TEST_P(EveryKindOfMemory, ContinuesAConversationWithItsOwnReply) {
  const Tokens question = random_text(random, 30);
  const Tokens answer = rig.run(turn(question)).tokens;
  const Request next = turn(question + answer + random_text(random, 20));
  const Update& reply = rig.run(next);
  EXPECT_GE(reply.tally.cached, system.size() + question.size() + answer.size() - 1);
  expect_fresh_result(reply, next);
}

TEST_P(EveryKindOfMemory, ResumesBeforeATurnThatTheTemplateRewrote) {
  const Tokens question = random_text(random, 60);
  rig.run(turn(question + Tokens(3, '!')));
  const Request next = turn(question + Tokens(30, '#'));
  const Update& reply = rig.run(next);
  EXPECT_GE(reply.tally.cached, system.size() + question.size() - 1);
  expect_fresh_result(reply, next);
}

TEST_P(EveryKindOfMemory, EvaluatesAPrefixOnceForRequestsThatArriveTogether) {
  std::vector<Request> requests;
  for (Token opener : {'p', 'q', 'r', 's'})
    rig.submit(requests.emplace_back(turn(Tokens{opener} + random_text(random, 20))));
  rig.drain();
  for (RequestId id = 1; id <= 4; id++) {
    EXPECT_EQ(rig.replies[id].tally.cached, id == 1 ? 0 : system.size());
    expect_fresh_result(rig.replies[id], requests[id - 1]);
  }
}

TEST_P(EveryKindOfMemory, BringsAnEvictedConversationBackFromRam) {
  const Tokens question = random_text(random, 300);
  const Tokens answer = rig.run(turn(question)).tokens;
  rig.run(Rig::request(Tokens{'z'} + random_text(random, 1000), 2));
  EXPECT_GT(rig.stepper.load().ram_bytes, 0u);
  const Request next = turn(question + answer + random_text(random, 10));
  const Update& reply = rig.run(next);
  EXPECT_GE(reply.tally.cached, system.size() + question.size());
  expect_fresh_result(reply, next);
}

TEST_P(EveryKindOfMemory, HandsOverAStablePrefixThatAnotherEngineCanUse) {
  Request first = turn(random_text(random, 20));
  first.stable_prefix = system.size();
  const std::shared_ptr<State> state = rig.run(first).prefix_to_store;
  ASSERT_TRUE(state);

  for (const size_t size : {state->size, state->size / 2}) {
    auto given = std::make_shared<State>(size);
    std::copy_n(state->bytes.get(), size, given->bytes.get());
    Rig restarted(kAllLevers, GetParam());
    Request next = turn(random_text(random, 20));
    next.stable_prefix = system.size();
    next.stable_prefix_is_stored = true;
    ASSERT_TRUE(restarted.run(next).wants_stored_prefix);
    restarted.stepper.supply_prefix(1, given);
    restarted.drain();
    EXPECT_EQ(restarted.replies[1].tally.cached, size == state->size ? system.size() : 0);
    next.stable_prefix_is_stored = false;
    expect_fresh_result(restarted.replies[1], next);
  }
}

TEST_P(EveryKindOfMemory, SharesNothingBetweenScopes) {
  Request request = turn(random_text(random, 20));
  rig.run(request);
  request.scope = "another key";
  EXPECT_EQ(rig.run(request).tally.cached, 0u);
}

// Arrivals, cancellations, evictions and a pool that is too small. `Rig::step` checks the invariants.
TEST_P(EveryKindOfMemory, SurvivesARandomLoad) {
  for (const Reuse reuse : {Reuse::kShared, Reuse::kOwn}) {
    Rig busy({reuse, true, true, 1 << 20}, GetParam(), 600), alone(kNoLevers, GetParam(), 600);
    std::vector<Request> requests;
    std::vector<Tokens> histories{{}};
    while (requests.size() < 120) {
      for (int arrivals = random() % 16 == 0 ? 12 : random() % 4 == 0; arrivals > 0; arrivals--) {
        Tokens rest = histories[random() % histories.size()];
        rest.resize(std::min<size_t>(rest.size(), random() % 400));
        rest = rest + random_text(random, 5 + random() % 100);
        rest.resize(std::min<size_t>(rest.size(), 390));
        histories.push_back(rest);
        Request& request = requests.emplace_back(turn(rest, random() % 5 == 0 ? 150 : random() % 20));
        request.scope = random() % 4 == 0 ? "b" : "a";
        busy.submit(request);
      }
      if (random() % 12 == 0) busy.stepper.cancel(busy.last_id - random() % 6);
      busy.step();
      ASSERT_FALSE(HasFailure());
    }
    busy.drain();
    for (RequestId id = 1; id <= requests.size(); id++) {
      ASSERT_TRUE(busy.replies[id].finish) << "request " << id << " was lost";
      expect_same_reply(busy.replies[id], alone.run(requests[id - 1]));
    }
  }
}

TEST(PrefixCache, AsksForAStoredPrefixOnceHoweverManyWantIt) {
  std::mt19937 random(6);
  Request request = Rig::request(random_text(random, 220), 2);
  request.stable_prefix = 200;
  const std::shared_ptr<State> state = Rig(kAllLevers).run(request).prefix_to_store;
  request.stable_prefix_is_stored = true;
  Rig rig(kAllLevers);
  for (int i = 0; i < 3; i++) rig.submit(request);
  rig.drain();
  EXPECT_EQ(rig.replies.size(), 1u);
  rig.stepper.supply_prefix(1, state);
  rig.drain();
  for (RequestId id = 1; id <= 3; id++) EXPECT_GE(rig.replies[id].tally.cached, 200u);
}

TEST(PrefixCache, KeepsTheModelsOwnSpellingOfAReply) {
  Rig rig(kAllLevers);
  std::mt19937 random(2);
  const Tokens start = random_text(random, 40), end = random_text(random, 40);
  rig.run(Rig::request(start + Tokens{'a', 'b', 'c'} + end, 1));
  EXPECT_EQ(rig.run(Rig::request(start + Tokens{kMergedAbc} + end + Tokens{'!'}, 1)).tally.cached, 81u);
}

TEST(PrefixMatch, ComparesBytesButNeverTakesTextForAReservedToken) {
  Rig rig(kNoLevers);
  const auto match = [&](const Tokens& prompt, const Tokens& cached) {
    const PrefixMatch found = match_text(rig.vocabulary, prompt, cached);
    return std::pair(found.prompt, found.cached);
  };
  using Lengths = std::pair<size_t, size_t>;
  EXPECT_EQ(match({'x', kMergedAbc, 'y', 'z'}, {'x', kMergedAb, 'c', 'y', 'z'}), Lengths(3, 4));
  EXPECT_EQ(match({'x', kMergedAbc, 'y'}, {'x', kMergedAb, 'd'}), Lengths(1, 1));
  EXPECT_EQ(match({'x', kEnd, 'y', 'y'}, rig.vocabulary.tokenize({std::string("x<|im_end|>y")})),
            Lengths(1, 1));
}

}  // namespace
}  // namespace llamaloop::test
