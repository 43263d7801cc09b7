#include "harness.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "llama.h"

namespace llamaloop::kernels {

extern const InstructionSet kEmulatedAvxVnni, kEmulatedAvx512Vnni;

namespace {

std::vector<float> floats_of(const ggml_tensor* tensor) {
  std::vector<float> values(ggml_nelements(tensor));
  ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
  return values;
}

}  // namespace

void load_ggml() {
  static std::once_flag once;
  std::call_once(once, [] {
    llama_log_set([](ggml_log_level level, const char* text,
                     void*) { level == GGML_LOG_LEVEL_ERROR&& std::fputs(text, stderr); },
                  nullptr);
    ggml_backend_load_all_from_path(LLAMALOOP_RUNTIME_DIR);
  });
}

void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.label; }

std::vector<Subject> subjects() {
  std::vector<Subject> all;
  const auto add = [&](const InstructionSet* set, std::string label) {
    std::replace(label.begin(), label.end(), '-', '_');
    all.push_back({set, label});
  };
  for (auto set = native_instruction_sets(); *set; ++set) add(*set, (*set)->name);
  if (all.empty()) return all;  // the emulation needs AVX2
  for (auto set : {&kEmulatedAvxVnni, &kEmulatedAvx512Vnni}) add(set, std::string("emulated-") + set->name);
  return all;
}

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{actual.at(i)} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

KernelTest::KernelTest() : device_(*GetParam().set, true), context_(ggml_init({64 << 20, nullptr, true})) {
  load_ggml();
  kernels_.reset(ggml_backend_dev_init(device(), nullptr));
  cpu_.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
}

ggml_tensor* KernelTest::place(ggml_backend_buffer_type_t type, ggml_tensor* tensor, const void* data) {
  ggml_backend_buffer_t buffer =
      ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, tensor));
  buffers_.emplace_back(buffer);
  ggml_backend_buffer_clear(buffer, 0xff);  // NaN, so that whatever goes unwritten shows
  ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
  if (data) ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
  return tensor;
}

ggml_tensor* KernelTest::in_host(ggml_tensor* tensor, const void* data) {
  return place(ggml_backend_cpu_buffer_type(), tensor, data);
}

ggml_tensor* KernelTest::in_packed(ggml_tensor* tensor, const void* data) {
  place(ggml_backend_dev_buffer_type(device()), tensor, data);
  ggml_backend_buffer_set_usage(tensor->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  return tensor;
}

ggml_tensor* KernelTest::from_floats(ggml_tensor* tensor, const std::vector<float>& values) {
  if (tensor->type == GGML_TYPE_F32) return in_host(tensor, values.data());
  std::vector<uint16_t> halves(values.size());
  ggml_get_type_traits(tensor->type)->from_float_ref(values.data(), halves.data(), values.size());
  return in_host(tensor, halves.data());
}

std::vector<float> KernelTest::normal(size_t count, float deviation) {
  std::normal_distribution<float> distribution(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = distribution(random_);
  return values;
}

ggml_cgraph* KernelTest::graph_of(ggml_tensor* node) {
  ggml_cgraph* graph = ggml_new_graph_custom(context(), 16, false);
  ggml_build_forward_expand(graph, node);
  return graph;
}

std::vector<float> KernelTest::compute(ggml_backend_t backend, ggml_tensor* node) {
  EXPECT_TRUE(ggml_backend_supports_op(backend, node));
  if (!node->buffer) in_host(node, nullptr);
  ggml_backend_buffer_clear(node->buffer, 0xff);
  EXPECT_EQ(ggml_backend_graph_compute(backend, graph_of(node)), GGML_STATUS_SUCCESS);
  return floats_of(node);
}

std::vector<float> KernelTest::on_kernels(ggml_tensor* node, int threads) {
  void* set_threads = ggml_backend_reg_get_proc_address(device_.registration(), "ggml_backend_set_n_threads");
  reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(kernels_.get(), threads);
  return compute(kernels_.get(), node);
}

std::vector<float> KernelTest::on_ggml(ggml_tensor* node) { return compute(cpu_.get(), node); }

std::vector<float> KernelTest::on_scheduler(ggml_tensor* node) {
  ggml_backend_t backends[] = {kernels_.get(), cpu_.get()};
  const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(backends, nullptr, 2, 64, false, true));
  EXPECT_EQ(ggml_backend_sched_graph_compute(scheduler.get(), graph_of(node)), GGML_STATUS_SUCCESS);
  return floats_of(node);
}

}  // namespace llamaloop::kernels
