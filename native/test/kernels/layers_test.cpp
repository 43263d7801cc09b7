#include <cmath>

#include "harness.h"

namespace llamaloop::kernels {
namespace {

class Layers : public KernelTest {
 protected:
  ggml_tensor* random(std::vector<int64_t> shape, float deviation = 1, float mean = 0) {
    ggml_tensor* tensor = ggml_new_tensor(context(), GGML_TYPE_F32, shape.size(), shape.data());
    std::vector<float> values = normal(ggml_nelements(tensor), deviation);
    for (float& value : values) value += mean;
    return from_floats(tensor, values);
  }

  void expect_like_ggml(ggml_tensor* node, double tolerance) {
    const std::vector<float> ours = on_kernels(node, 3);
    EXPECT_LE(relative_error(ours, on_ggml(node)), tolerance);
    EXPECT_EQ(ours, on_kernels(node, 1));
  }
};

TEST_P(Layers, WeighsTheOutputsOfExperts) {
  for (const int tokens : {1, 9})
    expect_like_ggml(ggml_mul(context(), random({48, 4, tokens}), random({1, 4, tokens})), 0);
}

TEST_P(Layers, ClampsAndGates) {
  expect_like_ggml(ggml_swiglu_oai(context(), random({96, 4, 5}, 6), random({96, 4, 5}, 6), 1.702f, 7), 1e-5);
}

TEST_P(Layers, JoinsAndConvolvesHistories) {
  for (const int tokens : {1, 13, 16, 53}) {
    ggml_tensor* fresh = ggml_transpose(context(), random({128, tokens, 2}));
    expect_like_ggml(ggml_concat(context(), random({3, 128, 2}), fresh, 0), 0);
    expect_like_ggml(ggml_ssm_conv(context(), random({3 + tokens, 128, 2}), random({4, 128})), 1e-6);
  }
}

TEST_P(Layers, FollowsTheDeltaRuleAndKeepsItsLastStates) {
  const int size = 128, heads = 4, sequences = 2;
  for (const auto& [tokens, kept] : {std::pair{1, 1}, {7, 1}, {7, 3}}) {
    const auto unit = [&, tokens = tokens] {
      return random({size, 2, tokens, sequences}, 1 / std::sqrt(size));
    };
    expect_like_ggml(ggml_gated_delta_net(context(), unit(), unit(), random({size, heads, tokens, sequences}),
                                          random({1, heads, tokens, sequences}, 0.1f, -0.5f),
                                          random({1, heads, tokens, sequences}, 0.1f, 0.5f),
                                          random({size, size, heads, sequences}), kept),
                     1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(, Layers, testing::ValuesIn(subjects()), testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Layers);

}  // namespace
}  // namespace llamaloop::kernels
