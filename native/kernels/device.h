#pragma once

#include "ggml-backend-impl.h"
#include "instruction_set.h"

namespace llamaloop::kernels {

// One instruction set's kernels, presented to ggml as an accelerator. It is immutable once built, and
// must outlive its buffers and back ends.
//
// llama.cpp asks the registered device where to put weights, and a back end's device where to put
// activations. The answers differ, so these are two ggml devices. A third is for projectors, whose
// loader keeps weights and activations in one kind of buffer.
class Device {
 public:
  Device(const InstructionSet& set, bool packs_weights);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  ggml_backend_reg_t registration() { return &registration_; }
  const InstructionSet& instruction_set() const { return set_; }
  ggml_backend_dev_t for_projectors() { return &for_projectors_; }
  // For projectors that the calling thread runs. Their loader sets threads only for ggml's own back end.
  static thread_local int projector_threads;
  bool packs_weights() const { return packs_weights_; }

 private:
  static Device& of(ggml_backend_dev_t device);
  ggml_backend_device describe();
  bool supports(const ggml_tensor* node, bool is_projector) const;

  const InstructionSet& set_;
  const bool packs_weights_;
  ggml_backend_reg registration_{};
  ggml_backend_device for_weights_;
  ggml_backend_device for_activations_;
  ggml_backend_device for_projectors_;
  ggml_backend_buffer_type packed_;
};

}  // namespace llamaloop::kernels
