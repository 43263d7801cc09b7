#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "device.h"
#include "ggml-cpp.h"

namespace llamaloop::kernels {

void load_ggml();

struct Subject {
  const InstructionSet* set;
  std::string label;
};

void PrintTo(const Subject& subject, std::ostream* out);

// Every instruction set that this CPU runs, and the emulated ones.
std::vector<Subject> subjects();

// The root mean square of the differences, as a share of that of `expected`. NaN if any value is.
double relative_error(const std::vector<float>& actual, const std::vector<float>& expected);

// Runs single operations on one instruction set, and on ggml's CPU back end for comparison.
class KernelTest : public testing::TestWithParam<Subject> {
 protected:
  KernelTest();

  ggml_context* context() { return context_.get(); }
  ggml_backend_dev_t device() { return ggml_backend_reg_dev_get(device_.registration(), 0); }

  // These give a tensor memory, which lasts as long as the test, and fill it.
  ggml_tensor* in_host(ggml_tensor* tensor, const void* data);
  ggml_tensor* in_packed(ggml_tensor* tensor, const void* data);
  ggml_tensor* from_floats(ggml_tensor* tensor, const std::vector<float>& values);

  std::vector<float> normal(size_t count, float deviation = 1);

  std::vector<float> on_kernels(ggml_tensor* node, int threads);
  std::vector<float> on_ggml(ggml_tensor* node);
  // Lets ggml's scheduler choose between the two, as llama.cpp does.
  std::vector<float> on_scheduler(ggml_tensor* node);

  std::mt19937_64 random_;

 private:
  ggml_tensor* place(ggml_backend_buffer_type_t type, ggml_tensor* tensor, const void* data);
  ggml_cgraph* graph_of(ggml_tensor* node);
  std::vector<float> compute(ggml_backend_t backend, ggml_tensor* node);

  Device device_;
  ggml_context_ptr context_;
  ggml_backend_ptr kernels_, cpu_;
  std::vector<ggml_backend_buffer_ptr> buffers_;
};

}  // namespace llamaloop::kernels
