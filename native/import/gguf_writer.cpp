#include "import/gguf_writer.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>

#include "engine/runtime.h"
#include "engine/types.h"
#include "gguf.h"
#include "llama.h"

namespace llamaloop {
namespace {

constexpr size_t kChunkBytes = 4 << 20;

// Those that need no importance matrix.
const std::map<std::string, llama_ftype> kQuantizations = {
    {"F32", LLAMA_FTYPE_ALL_F32},          {"F16", LLAMA_FTYPE_MOSTLY_F16},
    {"BF16", LLAMA_FTYPE_MOSTLY_BF16},     {"Q8_0", LLAMA_FTYPE_MOSTLY_Q8_0},
    {"Q6_K", LLAMA_FTYPE_MOSTLY_Q6_K},     {"Q5_K_M", LLAMA_FTYPE_MOSTLY_Q5_K_M},
    {"Q5_K_S", LLAMA_FTYPE_MOSTLY_Q5_K_S}, {"Q5_0", LLAMA_FTYPE_MOSTLY_Q5_0},
    {"Q4_K_M", LLAMA_FTYPE_MOSTLY_Q4_K_M}, {"Q4_K_S", LLAMA_FTYPE_MOSTLY_Q4_K_S},
    {"Q4_0", LLAMA_FTYPE_MOSTLY_Q4_0},     {"Q3_K_L", LLAMA_FTYPE_MOSTLY_Q3_K_L},
    {"Q3_K_M", LLAMA_FTYPE_MOSTLY_Q3_K_M}, {"Q3_K_S", LLAMA_FTYPE_MOSTLY_Q3_K_S},
    {"Q2_K", LLAMA_FTYPE_MOSTLY_Q2_K},
};

struct MetadataSetter {
  gguf_context* header;
  const char* key;
  void operator()(bool value) { gguf_set_val_bool(header, key, value); }
  void operator()(uint32_t value) { gguf_set_val_u32(header, key, value); }
  void operator()(float value) { gguf_set_val_f32(header, key, value); }
  void operator()(const std::string& value) { gguf_set_val_str(header, key, value.c_str()); }
  void operator()(const std::vector<int32_t>& values) {
    gguf_set_arr_data(header, key, GGUF_TYPE_INT32, values.data(), values.size());
  }
  void operator()(const std::vector<float>& values) {
    gguf_set_arr_data(header, key, GGUF_TYPE_FLOAT32, values.data(), values.size());
  }
  void operator()(const std::vector<std::string>& values) {
    std::vector<const char*> texts;
    for (const std::string& value : values) texts.push_back(value.c_str());
    gguf_set_arr_str(header, key, texts.data(), texts.size());
  }
};

ggml_type source_type(const SourceTensor& tensor) {
  if (tensor.type == "F32") return GGML_TYPE_F32;
  if (tensor.type == "F16") return GGML_TYPE_F16;
  if (tensor.type == "BF16") return GGML_TYPE_BF16;
  throw std::runtime_error("tensor " + tensor.name + " has the unsupported type " + tensor.type);
}

// ggml aborts on what is checked here.
ggml_tensor* declare(ggml_context* shapes, const gguf_context* header, const SourceTensor& source) {
  const std::vector<int64_t> sizes(source.shape.rbegin(), source.shape.rend());
  double count = 1;
  for (int64_t size : sizes) count *= std::max<int64_t>(size, 0);
  if (sizes.empty() || sizes.size() > GGML_MAX_DIMS || count < 1 || count > 1e12 ||
      source.name.size() >= GGML_MAX_NAME || gguf_find_tensor(header, source.name.c_str()) >= 0 ||
      (source.rotary_heads > 0 && source.shape[0] % (2 * source.rotary_heads) != 0)) {
    throw std::runtime_error("tensor " + source.name + " is repeated or has an impossible shape");
  }
  const bool is_q8 = source.as_q8 && sizes.size() == 2 && sizes[0] % ggml_blck_size(GGML_TYPE_Q8_0) == 0;
  const ggml_type type = is_q8                                ? GGML_TYPE_Q8_0
                         : sizes.size() == 1 || source.as_f32 ? GGML_TYPE_F32
                                                              : source_type(source);
  return ggml_set_name(ggml_new_tensor(shapes, type, static_cast<int>(sizes.size()), sizes.data()),
                       source.name.c_str());
}

void copy_tensor(const SourceTensor& source, const ggml_tensor* target, std::ostream& out) {
  const ggml_type type = source_type(source);
  const int64_t rows = source.shape[0], width = ggml_nelements(target) / rows;
  const size_t row_bytes = ggml_row_size(type, width);
  const size_t stride = row_bytes * source.parts;
  const int64_t chunk_rows =
      source.rotary_heads > 0 ? rows / source.rotary_heads : std::max<int64_t>(1, kChunkBytes / stride);
  std::ifstream in(std::filesystem::u8path(source.file), std::ios::binary);
  in.seekg(source.offset);
  std::vector<char> chunk(std::min(chunk_rows, rows) * stride);
  std::vector<float> widened(width);
  std::vector<char> converted(ggml_row_size(target->type, width));
  for (int64_t first = 0; first < rows; first += chunk_rows) {
    const int64_t count = std::min(chunk_rows, rows - first);
    if (!in.read(chunk.data(), count * stride)) {
      throw std::runtime_error(source.file + " is truncated inside tensor " + source.name);
    }
    for (int64_t i = 0; i < count; i++) {
      const int64_t stored = source.rotary_heads > 0 ? i / 2 + i % 2 * count / 2 : i;
      const char* row = chunk.data() + stored * stride + source.part * row_bytes;
      if (target->type == type) {
        out.write(row, row_bytes);
        continue;
      }
      if (type == GGML_TYPE_F32) {
        std::memcpy(widened.data(), row, row_bytes);
      } else {
        ggml_get_type_traits(type)->to_float(row, widened.data(), width);
      }
      ggml_quantize_chunk(target->type, widened.data(), converted.data(), 0, 1, width, nullptr);
      out.write(converted.data(), converted.size());
    }
  }
}

}  // namespace

void write_gguf(const std::string& path, const std::vector<std::pair<std::string, MetadataValue>>& metadata,
                const std::vector<SourceTensor>& tensors, const std::function<void(float)>& on_progress) {
  const Owned<gguf_context, gguf_free> header(gguf_init_empty());
  for (const auto& [key, value] : metadata) std::visit(MetadataSetter{header.get(), key.c_str()}, value);
  const Owned<ggml_context, ggml_free> shapes(
      ggml_init({ggml_tensor_overhead() * (tensors.size() + 1), nullptr, true}));
  std::vector<ggml_tensor*> targets;
  for (const SourceTensor& source : tensors) {
    targets.push_back(declare(shapes.get(), header.get(), source));
    gguf_add_tensor(header.get(), targets.back());
  }

  std::ofstream out(std::filesystem::u8path(path), std::ios::binary);
  std::vector<char> start(gguf_get_meta_size(header.get()));
  gguf_get_meta_data(header.get(), start.data());
  out.write(start.data(), start.size());
  const size_t alignment = gguf_get_alignment(header.get());
  for (size_t i = 0; i < tensors.size() && out; i++) {
    copy_tensor(tensors[i], targets[i], out);
    const size_t bytes = ggml_nbytes(targets[i]);
    out << std::string(GGML_PAD(bytes, alignment) - bytes, '\0');
    on_progress(static_cast<float>(i + 1) / tensors.size());
  }
  out.close();
  if (!out) throw std::runtime_error("cannot write " + path + ": " + std::strerror(errno));
}

std::vector<std::string> quantization_names() {
  std::vector<std::string> names;
  for (const auto& entry : kQuantizations) names.push_back(entry.first);
  return names;
}

void quantize_gguf(const std::string& from, const std::string& to, const std::string& quantization,
                   int threads) {
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = kQuantizations.at(quantization);
  params.nthread = threads;
  take_logged_error();
  if (llama_model_quantize(from.c_str(), to.c_str(), &params) != 0)
    throw std::runtime_error(take_logged_error());
}

}  // namespace llamaloop
