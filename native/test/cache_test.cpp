#include "cache_rig.h"

namespace llamaloop::test {
namespace {

class EveryKindOfMemory : public CacheTest {
 protected:
  Rig rig{kAllLevers, GetParam()};
};
FOR_EVERY_KIND_OF_MEMORY(EveryKindOfMemory);

TEST_P(EveryKindOfMemory, IsRecognised) {
  const std::map<std::string, MemoryKind> kinds{
      {"llama", MemoryKind::kFullAttention}, {"gemma3", MemoryKind::kSlidingWindow},
      {"mamba", MemoryKind::kWholeState},    {"llama_experts", MemoryKind::kFullAttention},
      {"lfm2", MemoryKind::kHybrid},         {"qwen35", MemoryKind::kHybrid}};
  EXPECT_EQ(rig.model.memory, kinds.at(GetParam()));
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

TEST_P(EveryKindOfMemory, SharesNothingBetweenKeys) {
  Request request = turn(random_text(random, 20));
  rig.run(request);
  request.cache_key = "another key";
  EXPECT_EQ(rig.run(request).tally.cached, 0u);
}

TEST_P(EveryKindOfMemory, KeepsAConversationBesideOtherRequestsThoughRamCannotHoldIt) {
  Rig cramped({Reuse::kShared, true, true, 1000}, GetParam(), 8192);
  const Request request = turn(random_text(random, 2500));
  cramped.run(request);
  for (int i = 0; i < 40; i++) cramped.run(Rig::request(random_text(random, 50), 2));
  const Update& retry = cramped.run(request);
  EXPECT_GE(retry.tally.cached, request.prompt.size() - 4);
  expect_fresh_result(retry, request);
}

TEST_P(EveryKindOfMemory, ReusesARawPrompt) {
  const Request request = Rig::request(random_text(random, 400), 60);
  rig.run(request);
  const Update& again = rig.run(request);
  EXPECT_EQ(again.tally.cached, 399u);
  expect_fresh_result(again, request);
}

TEST_P(EveryKindOfMemory, LearnsWherePromptsDiverge) {
  const auto ask = [&](Token opener) {
    const Request request = Rig::request(system + Tokens{opener} + random_text(random, 600), 2);
    const Update& reply = rig.run(request);
    expect_fresh_result(reply, request);
    return reply.tally;
  };
  EXPECT_EQ(ask('p').miss, Miss::kNone);
  const Tally second = ask('q'), third = ask('r');
  EXPECT_EQ(second.missed_at, system.size());
  EXPECT_EQ(second.miss, second.cached == 0 ? Miss::kNoCheckpoint : Miss::kChanged);
  EXPECT_EQ(third.cached, system.size());
  EXPECT_EQ(third.miss, Miss::kChanged);
}

TEST_P(EveryKindOfMemory, GoesBackToAnEarlierTurn) {
  const Tokens first = random_text(random, 100);
  Request request = turn(first + random_text(random, 400));
  request.chunks.insert(request.chunks.begin() + 1, {system.size() + first.size(), false});
  rig.run(request);
  const Request edited = turn(first + Tokens(30, '#'));
  const Update& reply = rig.run(edited);
  EXPECT_EQ(reply.tally.cached, system.size() + first.size());
  expect_fresh_result(reply, edited);
}

TEST_P(EveryKindOfMemory, SwapsTwoConversationsThroughRamThatHoldsOne) {
  Tokens texts[] = {Tokens{'p'} + random_text(random, 900), Tokens{'q'} + random_text(random, 900)};
  const auto go_on = [&](Rig& on, Tokens& text) {
    Request request = Rig::request(text + random_text(random, 8), 4);
    request.chunks = {{0, true}};
    const Update& reply = on.run(request);
    expect_fresh_result(reply, request);
    text = request.prompt + reply.tokens;
    return request.prompt.size() - reply.tally.cached;
  };
  for (Tokens text : texts) go_on(rig, text);
  Rig tight(
      {Reuse::kShared, true, true, rig.stepper.load().ram_bytes * 3 / 2 + (GetParam() == "mamba") * 30000},
      GetParam());
  for (int i = 0; i < 6; i++) EXPECT_EQ(go_on(tight, texts[i % 2]) < 10, i >= 2) << i;
}

TEST(PrefixCache, TakesFromAnIdleTextOnlyTheRoomThatIsNeeded) {
  std::mt19937 random(2);
  Rig rig({Reuse::kShared, true, true, 0});
  const Request request = Rig::request(Tokens{'p'} + random_text(random, 900), 2);
  rig.run(request);
  rig.run(Rig::request(Tokens{'q'} + random_text(random, 200), 2));
  const Tally tally = rig.run(request).tally;
  EXPECT_EQ(tally.cached, 768u);
  EXPECT_EQ(tally.miss, Miss::kEvicted);
}

TEST(PrefixCache, NeverGivesAPromptAnotherSpellingOfItsText) {
  Rig rig(kAllLevers);
  std::mt19937 random(2);
  const Tokens start = random_text(random, 40), end = random_text(random, 40);
  rig.run(Rig::request(start + Tokens{'a', 'b', 'c'} + end, 1));
  const Request merged = Rig::request(start + Tokens{kMergedAbc} + end, 4);
  const Update& reply = rig.run(merged);
  EXPECT_EQ(reply.tally.cached, 40u);
  expect_same_reply(reply, Rig(kNoLevers).run(merged));
}

struct Tiers {
  Reuse reuse;
  size_t ram_bytes, disk_bytes;
  bool has_room;  // for everything, so that nothing may be lost
};

// Arrivals, grammars, cancellations, restarts and a pool that is too small. `Rig::step` checks the
// invariants.
TEST_P(EveryKindOfMemory, SurvivesARandomLoad) {
  for (const Tiers tiers :
       {Tiers{Reuse::kShared, 1 << 30, 1 << 30, true}, Tiers{Reuse::kShared, 1 << 20, 2 << 20, false},
        Tiers{Reuse::kShared, 0, 0, false}, Tiers{Reuse::kOwn, 0, 0, false}}) {
    std::filesystem::remove_all(folder.path);
    Levers levers = with_disk(true, tiers.ram_bytes, tiers.disk_bytes);
    levers.reuse = tiers.reuse;
    Rig alone(kNoLevers, GetParam(), 900);
    std::vector<Tokens> histories{{}};
    std::vector<Request> answered;
    for (int life = 0; life < 3; life++) {
      Rig busy(levers, GetParam(), 900);
      const auto with_grammar = [](Rig& on, Request request) {
        if (request.max_tokens % 3 == 1)
          request.grammar = std::make_shared<const Constraint>(
              on.compiler.compile(R"lark(start: ("key: " /[0-9]{3}/ ", ")+ "!!")lark"));
        return request;
      };
      std::vector<Request> requests;
      std::map<RequestId, size_t> least_cached;
      while (requests.size() < 40) {
        for (int arrivals = random() % 16 == 0 ? 12 : random() % 4 == 0; arrivals > 0; arrivals--) {
          if (!answered.empty() && random() % 4 == 0) {
            const Request& again = requests.emplace_back(answered[random() % answered.size()]);
            least_cached[busy.submit(with_grammar(busy, again))] = again.chunks.back().end;
            continue;
          }
          Tokens rest = histories[random() % histories.size()];
          rest.resize(std::min<size_t>(rest.size(), random() % 600));
          rest = rest + random_text(random, 5 + random() % 200);
          rest.resize(std::min<size_t>(rest.size(), 590));
          histories.push_back(rest);
          Request& request = requests.emplace_back(turn(rest, random() % 5 == 0 ? 150 : random() % 20));
          request.scope = request.cache_key = random() % 4 == 0 ? "b" : "a";
          busy.submit(with_grammar(busy, request));
        }
        if (random() % 12 == 0) busy.stepper.cancel(busy.last_id - random() % 6);
        busy.step();
        ASSERT_FALSE(HasFailure());
      }
      busy.drain();
      for (RequestId id = 1; id <= requests.size(); id++) {
        const Update& reply = busy.replies[id];
        ASSERT_TRUE(reply.finish) << "request " << id << " was lost";
        expect_same_reply(reply, alone.run(with_grammar(alone, requests[id - 1])));
        if (reply.finish == Finish::kCancelled) continue;
        answered.push_back(requests[id - 1]);
        if (tiers.has_room) {
          EXPECT_GE(reply.tally.cached + kWorthwhileTokens, least_cached[id])
              << "request " << id << " of life " << life;
        }
      }
    }
  }
}

}  // namespace
}  // namespace llamaloop::test
