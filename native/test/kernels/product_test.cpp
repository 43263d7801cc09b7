#include <algorithm>
#include <cmath>

#include "block_layout.h"
#include "harness.h"
#include "random_model.h"

namespace llamaloop::kernels {
namespace {

// ggml rounds the activation scales of its 32-wide formats to F16; the kernels keep them in F32.
constexpr double kTolerance = 1e-3;

class Product : public KernelTest {
 protected:
  struct Weights {
    ggml_tensor *packed, *plain;
    std::vector<uint8_t> bytes;
  };

  Weights weights(ggml_type type, int columns, int rows, std::vector<uint8_t> bytes = {}) {
    if (bytes.empty()) bytes = random_blocks(type, columns * rows, random_);
    const auto matrix = [&] { return ggml_new_tensor_2d(context(), type, columns, rows); };
    return {in_packed(matrix(), bytes.data()), in_host(matrix(), bytes.data()), bytes};
  }

  ggml_tensor* inputs(int columns, const std::vector<float>& values) {
    return from_floats(ggml_new_tensor_2d(context(), GGML_TYPE_F32, columns, values.size() / columns),
                       values);
  }

  std::vector<float> multiply(const Weights& matrix, ggml_tensor* tokens, int threads = 2) {
    return on_kernels(ggml_mul_mat(context(), matrix.packed, tokens), threads);
  }

  double error(const Weights& matrix, ggml_tensor* tokens, int threads = 2) {
    return relative_error(multiply(matrix, tokens, threads),
                          on_ggml(ggml_mul_mat(context(), matrix.plain, tokens)));
  }

  template <class Body>
  static void for_each_type(Body body) {
    for (const BlockLayout& layout : kBlockLayouts) {
      SCOPED_TRACE(ggml_type_name(layout.type));
      body(layout.type, int(ggml_blck_size(layout.type)));
    }
  }
};

TEST_P(Product, MatchesGgmlOnOddSizes) {
  for_each_type([&](ggml_type type, int block) {
    for (const auto& [blocks, rows] : {std::pair{1, 7}, {3, 33}, {2, 96}}) {
      const Weights matrix = weights(type, blocks * block, rows);
      for (int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 35, 77}) {
        EXPECT_LT(error(matrix, inputs(blocks * block, normal(blocks * block * tokens)), 1 + tokens % 3),
                  kTolerance)
            << rows << " rows, " << tokens << " tokens";
      }
    }
  });
}

TEST_P(Product, MatchesGgmlOverSeveralSpansOfTokens) {
  for_each_type([&](ggml_type type, int) {
    EXPECT_LT(error(weights(type, 4096, 17), inputs(4096, normal(4096 * 141))), kTolerance);
  });
}

TEST_P(Product, DoesNotOverflowOnExtremeWeightsAndInputs) {
  for (const BlockLayout& layout : kBlockLayouts) {
    const int columns = 256, rows = 16, block_bytes = ggml_type_size(layout.type);
    for (uint8_t fill : {0x00, 0xff, 0x80, 0x7f}) {
      std::vector<uint8_t> bytes = random_blocks(layout.type, columns * rows, random_);
      for (size_t block = 0; block < bytes.size(); block += block_bytes) {
        // Every other block of a format with scales keeps random ones, or a fill of zero would hide the rest.
        const bool keeps_scales = block / block_bytes % 2;
        const int head = keeps_scales && ggml_blck_size(layout.type) > 32 ? 12 : 0;
        const int tail = keeps_scales && layout.type == GGML_TYPE_Q6_K ? 16 : 0;
        std::fill_n(&bytes[block + layout.words_at + head], 4 * layout.words - head - tail, fill);
      }
      const Weights matrix = weights(layout.type, columns, rows, bytes);
      for (int tokens : {1, 72}) {
        for (float value : {127.f, -127.f}) {
          EXPECT_LT(error(matrix, inputs(columns, std::vector(columns * tokens, value))), kTolerance)
              << ggml_type_name(layout.type) << " filled with " << int{fill} << " times " << value;
        }
      }
    }
  }
}

TEST_P(Product, ScalesWithHugeTinyAndZeroInputs) {
  for_each_type([&](ggml_type type, int block) {
    const Weights matrix = weights(type, block, 16);
    const std::vector<float> values = normal(block), base = multiply(matrix, inputs(block, values));
    for (float factor : {0x1p90f, 0x1p-70f, 0.f}) {
      const auto scaled = [&](std::vector<float> numbers) {
        for (float& number : numbers) number *= factor;
        return numbers;
      };
      EXPECT_LT(relative_error(multiply(matrix, inputs(block, scaled(values))), scaled(base)), 1e-6)
          << factor;
    }
  });
}

TEST_P(Product, GivesEachTokenTheSameResultInAnyBatch) {
  for_each_type([&](ggml_type type, int) {
    const int columns = 512, rows = 40;
    const Weights matrix = weights(type, columns, rows);
    std::vector<float> values = normal(columns * 80);
    values[columns] = INFINITY, values[2 * columns] = NAN;  // its neighbours
    const auto first_of = [&](int tokens) {
      std::vector<float> all =
          multiply(matrix, inputs(columns, {&values[0], &values[0] + columns * tokens}), 1 + tokens % 3);
      all.resize(rows);
      return all;
    };
    const std::vector<float> alone = first_of(1);
    for (int tokens : {2, 3, 4, 5, 6, 7, 8, 33, 80})
      EXPECT_EQ(first_of(tokens), alone) << tokens << " tokens";
  });
}

TEST_P(Product, MatchesGgmlOnExperts) {
  const int columns = 256, rows = 64, experts = 5, used = 3;
  for (const ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q8_0, GGML_TYPE_MXFP4}) {
    const std::vector<uint8_t> bytes = random_blocks(type, columns * rows * experts, random_);
    const auto stack = [&] { return ggml_new_tensor_3d(context(), type, columns, rows, experts); };
    ggml_tensor *packed = in_packed(stack(), bytes.data()), *plain = in_host(stack(), bytes.data());
    for (const int tokens : {1, 7, 130}) {
      // As llama.cpp has them: the first few of each token's ranking.
      std::vector<int32_t> ranks(experts * tokens);
      for (int i = 0; i < experts * tokens; ++i) ranks[i] = i % experts;
      for (auto row = ranks.begin(); row != ranks.end(); row += experts)
        std::shuffle(row + 1, row + experts, random_);
      ggml_tensor* all = in_host(ggml_new_tensor_2d(context(), GGML_TYPE_I32, experts, tokens), ranks.data());
      ggml_tensor* chosen = ggml_view_2d(context(), all, used, tokens, all->nb[1], 0);
      for (const int each : {1, used}) {
        ggml_tensor* input = from_floats(ggml_new_tensor_3d(context(), GGML_TYPE_F32, columns, each, tokens),
                                         normal(columns * each * tokens));
        EXPECT_LT(
            relative_error(on_kernels(ggml_mul_mat_id(context(), packed, input, chosen), 1 + tokens % 3),
                           on_ggml(ggml_mul_mat_id(context(), plain, input, chosen))),
            kTolerance)
            << ggml_type_name(type) << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(Product, MultipliesFloatsTheSameInAnyBatch) {
  const int columns = 224, rows = 7;
  for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16}) {
    ggml_tensor* matrix =
        from_floats(ggml_new_tensor_2d(context(), type, columns, rows), normal(columns * rows));
    ggml_backend_buffer_set_usage(matrix->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    const std::vector<float> values = normal(columns * 1000);
    const std::vector<float> all = multiply({matrix, matrix, {}}, inputs(columns, values));
    // ggml rounds the inputs to the type of the weights, and BF16 has eight bits.
    EXPECT_LT(error({matrix, matrix, {}}, inputs(columns, values)),
              type == GGML_TYPE_BF16 ? 2e-3 : kTolerance);
    for (const int tokens : {1, 2, 3, 5, 9}) {
      EXPECT_EQ(multiply({matrix, matrix, {}}, inputs(columns, {&values[0], &values[columns * tokens]}), 3),
                std::vector(&all[0], &all[rows * tokens]));
    }
  }
}

TEST_P(Product, ReadsStridedInputsOfFourDimensions) {
  ggml_tensor* whole =
      from_floats(ggml_new_tensor_4d(context(), GGML_TYPE_F32, 300, 3, 4, 2), normal(300 * 24));
  ggml_tensor* part =
      ggml_view_4d(context(), whole, 256, 3, 2, 2, whole->nb[1], whole->nb[3], whole->nb[2], 12);
  EXPECT_LT(error(weights(GGML_TYPE_Q4_K, 256, 20), part), kTolerance);
}

TEST_P(Product, ReadsAndWritesAnyRangeOfPackedWeights) {
  for_each_type([&](ggml_type type, int block) {
    Weights matrix = weights(type, 2 * block, 75);
    const size_t offset = 101, size = matrix.bytes.size() - 150;
    std::reverse(&matrix.bytes[offset], &matrix.bytes[offset + size]);
    ggml_backend_tensor_set(matrix.packed, &matrix.bytes[offset], offset, size);
    std::vector<uint8_t> read(matrix.bytes.size());
    ggml_backend_tensor_get(matrix.packed, &read[0], 0, 7);
    ggml_backend_tensor_get(matrix.packed, &read[7], 7, read.size() - 7);
    EXPECT_EQ(read, matrix.bytes);
  });
}

TEST_P(Product, PacksALargeMatrixWithoutLoss) {
  const Weights matrix = weights(GGML_TYPE_Q6_K, 2048, 1501);
  std::vector<uint8_t> read(matrix.bytes.size());
  ggml_backend_tensor_get(matrix.packed, read.data(), 0, read.size());
  EXPECT_TRUE(read == matrix.bytes);
}

TEST_P(Product, LeavesAViewOfPackedWeightsToGgml) {
  const Weights matrix = weights(GGML_TYPE_Q6_K, 256, 50);
  ggml_tensor* tokens = inputs(256, normal(256 * 3));
  const auto by_some_rows = [&](ggml_tensor* whole) {
    return ggml_mul_mat(context(), ggml_view_2d(context(), whole, 256, 20, whole->nb[1], 5 * whole->nb[1]),
                        tokens);
  };
  EXPECT_EQ(on_scheduler(by_some_rows(matrix.packed)), on_ggml(by_some_rows(matrix.plain)));
}

TEST_P(Product, DeclinesWeightsThatAreNotPacked) {
  ggml_tensor* tokens = inputs(256, normal(256));
  const auto takes = [&](ggml_tensor* matrix) {
    return ggml_backend_dev_supports_op(device(), ggml_mul_mat(context(), matrix, tokens));
  };
  EXPECT_FALSE(takes(weights(GGML_TYPE_Q4_K, 256, 16).plain));
  ggml_tensor* halves = in_packed(ggml_new_tensor_2d(context(), GGML_TYPE_F16, 256, 16), nullptr);
  EXPECT_TRUE(takes(halves)) << "an adapter's matrices land in the packed buffer";
  halves->data = nullptr;
  EXPECT_FALSE(takes(halves)) << "a model's own floats should not be put there";
}

TEST_P(Product, StaysWithGgmlWhenToldNotToPack) {
  Device beside_amx(*GetParam().set, false);
  EXPECT_EQ(ggml_backend_dev_buffer_type(ggml_backend_reg_dev_get(beside_amx.registration(), 0)),
            ggml_backend_cpu_buffer_type());
}

INSTANTIATE_TEST_SUITE_P(, Product, testing::ValuesIn(subjects()), testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Product);

}  // namespace
}  // namespace llamaloop::kernels
