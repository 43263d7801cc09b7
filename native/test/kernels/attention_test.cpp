#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "harness.h"

namespace llamaloop::kernels {
namespace {

// Values are rounded to ten bits and a sign.
constexpr double kTolerance = 2e-3;

struct Shape {
  int tokens, cells, key_heads, group, key_size = 64, value_size = key_size;
};

using Mask = std::function<float(int token, int cell)>;

float seen_if(bool seen) { return seen ? 0 : -INFINITY; }

Mask causal(const Shape& shape) {
  return [=](int token, int cell) { return seen_if(cell <= shape.cells - shape.tokens + token); };
}

class Attention : public KernelTest {
 protected:
  struct Operands {
    Shape shape;
    std::vector<float> queries, keys, values, mask, sinks;
  };

  Operands operands(const Shape& shape, const Mask& mask, float query_size = 2) {
    const auto cache = [&](int size) {
      std::vector<float> values = normal(size * shape.key_heads * shape.cells);
      for (float& value : values) value = ggml_fp16_to_fp32(ggml_fp32_to_fp16(value));
      return values;
    };
    Operands made{shape,
                  normal(shape.key_size * shape.key_heads * shape.group * shape.tokens, query_size),
                  cache(shape.key_size),
                  cache(shape.value_size),
                  {},
                  {}};
    for (int i = 0; i < shape.tokens * shape.cells; ++i)
      made.mask.push_back(mask(i / shape.cells, i % shape.cells));
    return made;
  }

  // Laid out as llama.cpp does: the heads of one token or cell lie together.
  ggml_tensor* node(const Operands& from, ggml_type cache_type, float alibi = 0, float soft_cap = 0) {
    const Shape& shape = from.shape;
    const int heads = shape.key_heads * shape.group;
    const auto by_head = [&](ggml_type type, int size, int count, int length,
                             const std::vector<float>& values) {
      return ggml_permute(context(),
                          from_floats(ggml_new_tensor_3d(context(), type, size, count, length), values), 0, 2,
                          1, 3);
    };
    ggml_tensor* result = ggml_flash_attn_ext(
        context(), by_head(GGML_TYPE_F32, shape.key_size, heads, shape.tokens, from.queries),
        by_head(cache_type, shape.key_size, shape.key_heads, shape.cells, from.keys),
        by_head(cache_type, shape.value_size, shape.key_heads, shape.cells, from.values),
        from_floats(ggml_new_tensor_2d(context(), GGML_TYPE_F16, shape.cells, shape.tokens), from.mask),
        1 / std::sqrt(float(shape.key_size)), alibi, soft_cap);
    if (!from.sinks.empty()) {
      ggml_flash_attn_ext_add_sinks(
          result, from_floats(ggml_new_tensor_1d(context(), GGML_TYPE_F32, heads), from.sinks));
    }
    return result;
  }

  // Over an F16 cache ggml sums in F16. The same numbers in an F32 cache make a far sharper reference.
  void expect_match(const Operands& given, double tolerance = kTolerance) {
    const std::vector<float> expected = on_ggml(node(given, GGML_TYPE_F32));
    ggml_tensor* attention = node(given, GGML_TYPE_F16);
    for (int threads : {1, 2, 5}) {
      EXPECT_LT(relative_error(on_kernels(attention, threads), expected), tolerance)
          << given.shape.tokens << " tokens, " << given.shape.cells << " cells, group " << given.shape.group
          << ", head size " << given.shape.key_size << ", " << threads << " threads";
    }
  }
};

TEST_P(Attention, MatchesGgmlForAnyBatchAndGrouping) {
  for (int tokens : {1, 2, 3, 5, 6, 7, 8, 17}) {
    for (const auto& [key_heads, group] : {std::pair{3, 1}, {2, 3}, {1, 7}}) {
      const Shape shape{tokens, 200 + tokens, key_heads, group};
      expect_match(operands(shape, causal(shape)));
    }
  }
}

TEST_P(Attention, MatchesGgmlWhenCutIntoManyTasks) {
  for (const Shape& shape :
       {Shape{211, 256, 3, 1, 32}, {45, 128, 3, 5, 32}, {20, 192, 17, 1, 32}, {1, 1, 1, 1}}) {
    expect_match(operands(shape, causal(shape)));
  }
}

TEST_P(Attention, MatchesGgmlForEachHeadSize) {
  for (const auto& [keys, values] :
       {std::pair{80, 80}, {96, 96}, {128, 128}, {256, 256}, {512, 512}, {192, 128}, {48, 64}}) {
    for (int tokens : {1, 2, 9}) {
      const Shape shape{tokens, 128, 2, 2, keys, values};
      expect_match(operands(shape, causal(shape)));
    }
  }
}

TEST_P(Attention, MatchesGgmlUnderEachKindOfMask) {
  const std::pair<const char*, Mask> masks[] = {
      {"window", [](int token, int cell) { return seen_if(cell > 200 + token && cell <= 300 + token); }},
      {"shared prefix, then interleaved",
       [](int token, int cell) { return seen_if(cell < 100 || cell % 12 == token); }},
      {"a range each", [](int token, int cell) { return seen_if(cell / 40 == token); }},
      {"tokens that see nothing", [](int token, int cell) { return seen_if(token % 2 && cell > 70); }},
      {"random", [&](int token, int) { return seen_if(int(random_() % 12) <= token); }},
      {"finite biases", [](int token, int cell) { return (cell + token) % 7 * -0.5f; }},
  };
  for (const auto& [name, mask] : masks) {
    SCOPED_TRACE(name);
    for (int group : {1, 4}) expect_match(operands({12, 512, 2, group}, mask));
  }
}

TEST_P(Attention, MatchesGgmlOnExtremeValues) {
  for (const Shape& shape : {Shape{1, 256, 2, 1}, {9, 256, 2, 2}}) {
    expect_match(operands(shape, causal(shape), 1e-20f));
    Operands large = operands(shape, causal(shape), 300);
    for (float& value : large.values) value = std::copysign(65504.f, value);
    expect_match(large, 2e-2);  // scores in the hundreds keep only two decimals
  }
}

TEST_P(Attention, MatchesGgmlWithSinks) {
  for (const Shape& shape : {Shape{1, 256, 2, 1}, {9, 256, 2, 2}}) {
    Operands given = operands(shape, causal(shape));
    given.sinks = normal(shape.key_heads * shape.group, 8);
    expect_match(given);
  }
}

TEST_P(Attention, MatchesGgmlUnderASoftCap) {
  const Shape shape{9, 256, 2, 2};
  const Operands given = operands(shape, causal(shape), 8);
  EXPECT_LT(relative_error(on_kernels(node(given, GGML_TYPE_F16, 0, 5), 2),
                           on_ggml(node(given, GGML_TYPE_F32, 0, 5))),
            kTolerance);
}

// One cell has most of the weight. Each of the others has less than the grid's step, and they all lean one
// way.
TEST_P(Attention, KeepsTheWeightOfManySmallCells) {
  const Shape shape{1, 16384, 1, 1};
  Operands given = operands(shape, [](int, int cell) { return cell == 0 ? 12.f : 0.f; }, 0.5f);
  for (size_t i = 64; i < given.values.size(); ++i) given.values[i] = 2;
  expect_match(given, 1e-2);
}

TEST_P(Attention, GivesTheSameBitsInAnyBatchOnAnyThreadsWhereverTheCellsLie) {
  for (const Shape& shape : {Shape{41, 300, 2, 3}, {70, 200, 3, 1, 128}}) {
    const Operands given = operands(shape, causal(shape));
    const std::vector<float> all = on_kernels(node(given, GGML_TYPE_F16), 2);
    const size_t width = shape.key_heads * shape.group * shape.key_size,
                 cell_size = shape.key_heads * shape.key_size;
    for (const int tokens : {1, 2, 7, 35}) {
      // The last tokens alone, in a larger cache among other sequences' cells.
      Shape moved_shape = shape;
      moved_shape.tokens = tokens, moved_shape.cells = 2 * shape.cells;
      Operands moved = operands(moved_shape, [](int, int) { return seen_if(false); });
      moved.queries.assign(given.queries.end() - tokens * width, given.queries.end());
      std::vector<int> places(moved_shape.cells);
      std::iota(places.begin(), places.end(), 0);
      std::shuffle(places.begin(), places.end(), random_);
      for (int cell = 0; cell < shape.cells; ++cell) {
        for (auto cache : {&Operands::keys, &Operands::values})
          std::copy_n(&(given.*cache)[cell * cell_size], cell_size,
                      &(moved.*cache)[places[cell] * cell_size]);
        for (int token = 0; token < tokens; ++token)
          moved.mask[token * moved_shape.cells + places[cell]] =
              causal(shape)(shape.tokens - tokens + token, cell);
      }
      for (const int threads : {1, 7})
        EXPECT_TRUE(on_kernels(node(moved, GGML_TYPE_F16), threads) ==
                    std::vector(all.end() - tokens * width, all.end()))
            << tokens << " tokens, " << threads << " threads";
    }
  }
}

TEST_P(Attention, IgnoresWhateverHiddenCellsHold) {
  const int hidden = 77, cell_size = 2 * 64;
  Operands given = operands({8, 128, 2, 2}, [](int, int cell) { return seen_if(cell != hidden); });
  const std::vector<float> clean = on_kernels(node(given, GGML_TYPE_F16), 2);
  for (auto cache : {&Operands::keys, &Operands::values}) {
    for (float poison : {INFINITY, NAN}) {
      Operands poisoned = given;
      (poisoned.*cache)[(hidden + 1) * cell_size - 1] = poison;
      EXPECT_EQ(on_kernels(node(poisoned, GGML_TYPE_F16), 2), clean);
    }
  }
}

TEST_P(Attention, DeclinesWhatItDoesNotImplement) {
  const Shape plain{2, 64, 1, 1}, odd_head{2, 64, 1, 1, 72};
  const Operands given = operands(plain, causal(plain));
  for (ggml_tensor* other : {node(given, GGML_TYPE_F32), node(given, GGML_TYPE_F16, 8),
                             node(operands(odd_head, causal(odd_head)), GGML_TYPE_F16)}) {
    EXPECT_FALSE(ggml_backend_dev_supports_op(device(), other));
  }
}

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(subjects()), testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Attention);

}  // namespace
}  // namespace llamaloop::kernels
