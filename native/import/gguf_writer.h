#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace llamaloop {

using MetadataValue = std::variant<bool, uint32_t, float, std::string, std::vector<int32_t>,
                                   std::vector<float>, std::vector<std::string>>;

// A row-major array of floats somewhere in a file.
struct SourceTensor {
  std::string name;
  std::vector<int64_t> shape;  // slowest dimension first
  std::string type;            // F32, F16 or BF16
  std::string file;
  uint64_t offset = 0;
  // If not 0, the rows are this many heads, and each head's two rotary halves get interleaved.
  int64_t rotary_heads = 0;
  // Each stored row holds `parts` rows of as many tensors, one after another, and this one is `part`.
  int64_t part = 0, parts = 1;
  bool as_f32 = false, as_q8 = false;
};

// Streams the tensors into a GGUF file. Vectors become F32, as ggml needs, and so does whatever asks to.
void write_gguf(const std::string& path, const std::vector<std::pair<std::string, MetadataValue>>& metadata,
                const std::vector<SourceTensor>& tensors, const std::function<void(float)>& on_progress);

std::vector<std::string> quantization_names();

void quantize_gguf(const std::string& from, const std::string& to, const std::string& quantization,
                   int threads);

}  // namespace llamaloop
