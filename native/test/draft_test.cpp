#include "rig.h"

namespace llamaloop::test {
namespace {

const Levers kAssumedPrices{Reuse::kShared, true, true, 64 << 20, {}, false};

Tokens bytes_of(const std::string& text) { return Tokens(text.begin(), text.end()); }

struct Pair {
  std::string model, draft;
};

class EveryDrafter : public testing::TestWithParam<Pair> {};

// Three tokens are far likelier than the rest, so that any drafter is right now and then. Later turns start
// from what earlier ones left in the cache, just after their last draft was taken back.
TEST_P(EveryDrafter, LeavesEveryReplyAsItIs) {
  Rig rig(kAssumedPrices, GetParam().model, 2048, GetParam().draft), plain(kNoLevers, GetParam().model, 2048);
  std::mt19937 random(1);
  Tally total;
  Tokens history;
  for (int round = 0; round < 24; round++) {
    std::vector<Request> requests;
    for (int i = 0; i < (round % 4 == 3 ? 6 : 1); i++) {
      if (random() % 5 == 0 || history.size() > 1400) history.resize(history.size() / 2);
      Request& request = requests.emplace_back(Rig::request(
          history + random_text(random, round == 8 ? 700 : 1 + random() % 40), 1 + random() % 90));
      request.sampling.logit_bias.insert(request.sampling.logit_bias.end(),
                                         {{'x', 22}, {'y', 20}, {'z', 20}});
      request.sampling.temperature = random() % 3 * 0.7f;
      request.sampling.seed = random();
    }
    const auto with_grammar = [&](Rig& on, Request request) {
      if (round % 3 == 1)
        request.grammar = std::make_shared<const Constraint>(
            on.compiler.compile(R"(start: ("key: " /[xyz]{3}/ ", ")+ "!")"));
      // Forced tokens are skipped only without logprobs.
      if (round % 6 == 1 && &on == &rig) request.top_logprobs = -1;
      return request;
    };
    const RequestId first = rig.last_id + 1;
    for (const Request& request : requests) rig.submit(with_grammar(rig, request));
    rig.drain();
    for (size_t i = 0; i < requests.size(); i++) {
      Update reply = rig.replies[first + i];
      const Update& expected = plain.run(with_grammar(plain, requests[i]));
      if (round % 6 == 1) reply.logprobs = expected.logprobs;
      expect_same_reply(reply, expected);
      ASSERT_FALSE(HasFailure()) << "in round " << round;
      total.drafted += reply.tally.drafted;
      total.accepted += reply.tally.accepted;
    }
    history = requests[0].prompt + rig.replies[first].tokens;
  }
  EXPECT_GT(total.accepted, 100u);
  EXPECT_GT(total.drafted, total.accepted + 100);
}

INSTANTIATE_TEST_SUITE_P(, EveryDrafter,
                         testing::Values(Pair{"llama", ""}, Pair{"mamba", ""}, Pair{"lfm2", ""},
                                         Pair{"qwen35", ""}, Pair{"qwen35_head", ""}, Pair{"llama", "qwen35"},
                                         Pair{"gemma3", "llama"}, Pair{"lfm2", "gemma3"},
                                         Pair{"qwen35", "llama"}, Pair{"mamba", "lfm2"}),
                         [](const auto& info) { return info.param.model + "_by_" + info.param.draft; });

class ItsOwnDraftModel : public testing::TestWithParam<std::string> {};

TEST_P(ItsOwnDraftModel, GuessesMostTokensAtAnyTemperatureAndUnderAGrammar) {
  if (!kernels::are_exact()) GTEST_SKIP() << "two runs of one model may part";
  Rig rig(kAssumedPrices, GetParam(), 1024, GetParam()), alone(kAssumedPrices, GetParam());
  std::mt19937 random(2);
  for (const float temperature : {0.f, 1.f}) {
    Request request = Rig::request(random_text(random, 20), 200);
    request.sampling.temperature = temperature;
    const auto passes = [&](Rig& on) {
      request.grammar = std::make_shared<const Constraint>(on.compiler.compile("start: /[A-Z0-9+-]{300}/"));
      return on.run(request).tally.passes;
    };
    EXPECT_LT(2 * passes(rig), passes(alone));
  }
}

INSTANTIATE_TEST_SUITE_P(, ItsOwnDraftModel, testing::Values("llama", "gemma3", "qwen35", "mamba"),
                         [](const auto& info) { return info.param; });

int draft_cells(const Model& model) {
  int cells = 0;
  for (int lane = 0; lane < Model::kDraftLanes; lane++)
    cells += llama_memory_seq_pos_max(llama_get_memory(model.draft_context()), lane) + 1;
  return cells;
}

TEST(DraftModel, ReadsNothingBeforeTheFirstTokenAndThenOnlyTheEndOfALongPrompt) {
  Rig rig(kAssumedPrices, "llama", 4096, "llama");
  std::mt19937 random(3);
  const RequestId id = rig.submit(Rig::request(random_text(random, 3000), 100));
  while (rig.replies[id].tokens.empty()) rig.step();
  EXPECT_EQ(draft_cells(rig.model), 0);
  rig.drain();
  EXPECT_GT(draft_cells(rig.model), 300);
  EXPECT_LT(draft_cells(rig.model), 450);
}

TEST(DraftModel, ThatFailsCostsNoReply) {
  Rig rig(kAssumedPrices, "llama", 1024, "llama"), plain(kNoLevers);
  llama_set_abort_callback(rig.model.draft_context(), [](void*) { return true; }, nullptr);
  const Request request = Rig::request({'h', 'i'}, 40);
  expect_same_reply(rig.run(request), plain.run(request));
}

TEST(Drafts, CostNoReplyWhereThePromptIsNotText) {
  Rig rig(kAssumedPrices);
  Request request = Rig::request({'a', 0xF4, 0x90, 0x80, 0x80, 'b'}, 4);
  request.grammar = std::make_shared<const Constraint>(rig.compiler.compile("start: /[a-z]{9}/"));
  EXPECT_EQ(rig.run(request).tokens.size(), 4u);
}

TEST(PredictionHead, IsUsedWhenTheFileHasOneWithRollbackForItsMisses) {
  Rig rig(kAssumedPrices, "qwen35_head");
  EXPECT_GT(llama_n_rs_seq(rig.model.context()), 0u);
  rig.run(Rig::request({'h', 'i'}, 20));
  EXPECT_GT(draft_cells(rig.model), 2);
  EXPECT_EQ(Rig(kAssumedPrices, "qwen35").model.draft_context(), nullptr);
}

// A grammar with one way to go stands for a model that writes this text. Nothing of it is forced.
Tally write(Rig& rig, const std::string& prompt, const std::string& reply) {
  Request request = Rig::request(bytes_of(prompt), 1000);
  request.grammar = std::make_shared<const Constraint>(rig.compiler.compile("start: \"" + reply + "\""));
  return rig.run(request).tally;
}

TEST(Edits, KeepTheirPlaceAcrossChanges) {
  Rig rig({Reuse::kShared, false, true, 0, {}, false}, "llama", 2048);
  std::string original, edited;
  for (char name = 'A'; name <= 'T'; name++) {
    const std::string start = std::string("def ") + name;
    original += start + "(i): return sum(i); ";
    edited += start + (name == 'H'   ? "(r): return 1 + sum(r); "
                       : name == 'M' ? "(r): sum(r); "
                                     : "(r): return sum(r); ");
  }
  const Tally tally = write(rig, original + " Rename it.", edited);
  EXPECT_GT(tally.accepted, 0.9 * edited.size());
  EXPECT_LT(tally.passes, 40u) << "there are 40 renames, and 20 lines that differ only in one letter";
}

}  // namespace
}  // namespace llamaloop::test
