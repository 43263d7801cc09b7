#include <future>

#include "engine/engine.h"
#include "rig.h"

namespace llamaloop::test {
namespace {

std::string text_of(const Rig& rig, const Tokens& tokens) {
  std::string text;
  for (Token token : tokens) text += rig.vocabulary.piece(token);
  return text;
}

Request with_grammar(Rig& rig, const std::string& lark, int top_logprobs) {
  Request request = Rig::request({'h', 'i'}, 100);
  request.grammar = std::make_shared<const Constraint>(rig.compiler.compile(lark));
  request.top_logprobs = top_logprobs;
  return request;
}

TEST(ForcedTokens, ChangeNeitherTheReplyNorItsLogprobs) {
  const std::string lark = R"(start: "name: " /[a-z]{4}/ ", and the rest is fixed " /[0-9]{2}/)";
  // Drafts are off: they would cover some of the same tokens, and how many depends on timing.
  Rig rig({Reuse::kShared, true, false, 0}), reference(kNoLevers);
  const Update expected = reference.run(with_grammar(reference, lark, 2));
  EXPECT_EQ(expected.tally.forced, 0u);

  const Update skipped = rig.run(with_grammar(rig, lark, -1));
  EXPECT_EQ(text_of(rig, skipped.tokens), text_of(reference, expected.tokens));
  EXPECT_GE(skipped.tally.forced, 28u);
  EXPECT_EQ(skipped.finish, Finish::kStop);

  const Update scored = rig.run(with_grammar(rig, lark, 2));
  expect_same_reply(scored, expected);
  EXPECT_GE(scored.tally.forced, 26u);
  EXPECT_LT(scored.logprobs[0].chosen, -1) << "logprobs are the model's own, from before the grammar";
}

TEST(ForcedTokens, TakeTheirShareOfTheFirstBatchAsTheReplysTime) {
  Rig rig(kAllLevers);
  const Tally tally =
      rig.run(with_grammar(rig, R"(start: "all of these many tokens are forced" /[0-9]/)", -1)).tally;
  // Two tokens of the batch were the prompt's.
  ASSERT_GE(tally.forced, 30u);
  EXPECT_GE(tally.predicted_ms, 10 * tally.prompt_ms);
}

TEST(Stepper, NeverSamplesATokenThatTheModelSuppresses) {
  Rig rig(kNoLevers);
  Request request = Rig::request({'h', 'i'}, 4);
  request.sampling.logit_bias = {{kSuppressed, 100}, {'x', 50}};
  EXPECT_EQ(rig.run(request).tokens, Tokens(4, 'x'));
}

TEST(SlowMasks, GiveTheSameReplyFromAnotherThreadAndCanBeCancelled) {
  const std::string lark = R"(start: /[a-z]{20}/ " and " /[0-9]{20}/)";
  Rig rig(kAllLevers), reference(kNoLevers);
  Request slow = with_grammar(rig, lark, 2);
  slow.grammar = std::make_shared<const Constraint>(rig.compiler.compile(lark, /*slow_mask_ms=*/0));
  const Request plain = Rig::request({'y', 'o'}, 30);
  const RequestId kept = rig.submit(slow), beside = rig.submit(plain);
  for (int steps = 1; steps < 8; steps++) {
    const RequestId id = rig.submit(slow);
    for (int i = 0; i < steps; i++) rig.step();
    rig.stepper.cancel(id);
  }
  rig.drain();
  expect_same_reply(rig.replies[kept], reference.run(with_grammar(reference, lark, 2)));
  expect_same_reply(rig.replies[beside], reference.run(plain));
  EXPECT_EQ(rig.replies[kept].finish, Finish::kStop);
  EXPECT_EQ(rig.replies[rig.last_id].finish, Finish::kCancelled);
}

// Counts the 16 possible replies of four tokens with and without drafts, from unrelated seeds.
TEST(Drafts, KeepTheSamplingDistribution) {
  constexpr int kRuns = 1500;
  std::map<Tokens, std::array<double, 2>> counts;
  size_t accepted = 0, drafted = 0;
  for (const bool drafts : {false, true}) {
    Rig rig({Reuse::kShared, false, drafts, 0});
    for (int run = 0; run < kRuns; run++) {
      Request request = Rig::request(Tokens(24, 'x'), 4);
      request.sampling = {};
      request.sampling.temperature = 4;
      request.sampling.top_k = 2;
      request.sampling.logit_bias = {{'x', 56}, {'y', 50}};
      request.sampling.seed = run + drafts * kRuns;
      const Update& reply = rig.run(request);
      counts[reply.tokens][drafts]++;
      accepted += reply.tally.accepted;
      drafted += reply.tally.drafted;
    }
  }
  EXPECT_GT(accepted, 100u);
  EXPECT_GT(drafted, accepted + 30);
  double chi_square = 0;
  for (const auto& [reply, count] : counts)
    chi_square += std::pow(count[0] - count[1], 2) / (count[0] + count[1]);
  EXPECT_GE(counts.size(), 10u);
  EXPECT_LT(chi_square, 37.7) << "the 99.9th percentile at 15 degrees of freedom";
}

TEST(Stepper, CancelsInPrefillAndInTheQueue) {
  Rig rig(kAllLevers);
  std::mt19937 random(3);
  const RequestId running = rig.submit(Rig::request(Tokens{'p'} + random_text(random, 900), 5));
  const RequestId queued = rig.submit(Rig::request(Tokens{'q'} + random_text(random, 900), 5));
  rig.step();
  EXPECT_EQ(rig.stepper.load().waiting, 1u);
  const size_t evaluated = rig.stepper.load().cached_tokens;
  rig.stepper.cancel(queued);
  rig.stepper.cancel(running);
  rig.drain();
  EXPECT_LT(evaluated, 900u);
  EXPECT_EQ(rig.stepper.load().cached_tokens, evaluated);
  EXPECT_EQ(rig.replies[running].finish, Finish::kCancelled);
  EXPECT_EQ(rig.replies[queued].finish, Finish::kCancelled);
}

TEST(Stepper, PausesASequenceWhoseReaderFallsBehind) {
  Rig rig(kAllLevers, "llama", 2048);
  const Update& reply = rig.run(Rig::request({'h', 'i'}, 1500));
  EXPECT_FALSE(reply.finish);
  EXPECT_LT(reply.tokens.size(), Sequence::kReadAhead + 32);
  EXPECT_EQ(rig.run(Rig::request(Tokens(2000, 'x'), 4)).tokens.size(), 4u) << "it holds no room meanwhile";
  rig.stepper.acknowledge(1, 1000);
  rig.drain();
  EXPECT_EQ(reply.tokens.size(), 1500u);
}

TEST(Stepper, AdmitsAQuietScopeBeforeABusyOnesBacklog) {
  Rig rig(kNoLevers);
  std::mt19937 random(4);
  for (int i = 0; i < 6; i++) rig.submit(Rig::request(random_text(random, 400), 4));
  Request late = Rig::request(random_text(random, 400), 4);
  late.scope = "quiet";
  const RequestId id = rig.submit(late);
  while (!rig.replies[id].finish) rig.step();
  EXPECT_GE(rig.stepper.load().waiting + rig.stepper.load().running, 4u);
}

TEST(Stepper, FailsABadRequestAlone) {
  Rig rig(kAllLevers);
  std::vector<Request> bad(7, Rig::request({'h', 'i'}, 4));
  bad[0].prompt = {};
  bad[1].prompt = {-1};
  bad[2].prompt = Tokens(1024, 'x');
  bad[3].sampling.logit_bias = {{100000, 1}};
  bad[4].replayed = 3;
  bad[5].chunks = {{5, false}};
  bad[6] = with_grammar(rig, R"(start: "no")", -1);
  bad[6].replayed = 2;
  for (const Request& request : bad) rig.submit(request);
  EXPECT_EQ(rig.run(Rig::request({'h', 'i'}, 4)).tokens.size(), 4u);
  for (RequestId id = 1; id <= bad.size(); id++) EXPECT_EQ(rig.replies[id].finish, Finish::kError) << id;
}

TEST(Stepper, FailsOnlyTheRequestsInAFailedDecode) {
  Rig rig(kAllLevers);
  std::mt19937 random(5);
  const Request request = Rig::request(random_text(random, 900), 4);
  const RequestId victim = rig.submit(Rig::request(Tokens(900, 'x'), 4));
  const RequestId waiting = rig.submit(request);
  llama_set_abort_callback(rig.model.context(), [](void*) { return true; }, nullptr);
  rig.step();
  llama_set_abort_callback(rig.model.context(), nullptr, nullptr);
  rig.drain();
  EXPECT_EQ(rig.replies[victim].finish, Finish::kError);
  expect_same_reply(rig.replies[waiting], Rig(kNoLevers).run(request));
}

TEST(Engine, OutlivesAFailureThatBelongsToNoRequest) {
  const Model model = load_tiny_model("llama", 1024);
  const Vocabulary vocabulary(model.vocab());
  std::promise<Finish> endings[2];
  Engine engine(model, vocabulary, kAllLevers, [&](const std::vector<Update>& updates) {
    for (const Update& update : updates) {
      if (update.finish) endings[update.id].set_value(*update.finish);
    }
  });
  Request request = Rig::request({'h', 'i'}, 4);
  engine.post([request](Stepper& stepper) { stepper.submit(request), throw std::bad_alloc(); });
  EXPECT_EQ(endings[0].get_future().get(), Finish::kError);
  request.id = 1;
  engine.post([request](Stepper& stepper) { stepper.submit(request); });
  EXPECT_EQ(endings[1].get_future().get(), Finish::kLength);
}

TEST(Engine, TakesCommandsFromManyThreadsAndEndsEveryRequestOnce) {
  const Model model = load_tiny_model("llama", 1024);
  const Vocabulary vocabulary(model.vocab());
  GrammarCompiler compiler(vocabulary);
  std::map<RequestId, int> endings;
  {
    Engine engine(model, vocabulary, kAllLevers, [&](const std::vector<Update>& updates) {
      for (const Update& update : updates) endings[update.id] += update.finish.has_value();
    });
    std::vector<std::future<void>> clients;
    for (RequestId client = 0; client < 4; client++) {
      clients.push_back(std::async(std::launch::async, [&, client] {
        for (RequestId id = client * 20; id < client * 20 + 20; id++) {
          Request request = Rig::request(vocabulary.tokenize({"request " + std::to_string(id)}), 40);
          request.id = id;
          request.grammar = std::make_shared<const Constraint>(compiler.compile("start: /[a-z ]+/"));
          engine.post([request](Stepper& stepper) { stepper.submit(request); });
          if (engine.load().running > 4) engine.post([id](Stepper& stepper) { stepper.cancel(id - 1); });
        }
      }));
    }
  }
  ASSERT_EQ(endings.size(), 80u);
  for (const auto& [id, count] : endings) EXPECT_EQ(count, 1) << id;
}

}  // namespace
}  // namespace llamaloop::test
