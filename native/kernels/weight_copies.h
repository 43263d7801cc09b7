#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "ggml-backend.h"
#include "instruction_set.h"

namespace llamaloop::kernels {

// Multiplies weights that their loader left in a form that the kernels cannot read, from copies made on first
// use: a projector's are packed, and an adapter's short rows are padded. The weights must outlive it.
class WeightCopies {
 public:
  explicit WeightCopies(ggml_backend_buffer_type_t packed) : packed_(packed) {}

  void multiply(ggml_tensor* node, const InstructionSet& set, Workspace& workspace);

 private:
  struct Copy {
    ggml_tensor tensor;
    std::unique_ptr<ggml_backend_buffer, decltype(&ggml_backend_buffer_free)> buffer;
  };

  ggml_tensor* copy_of(const ggml_tensor* weights);

  ggml_backend_buffer_type_t packed_;
  std::unordered_map<const void*, Copy> copies_;
  std::vector<char> inputs_;
};

}  // namespace llamaloop::kernels
