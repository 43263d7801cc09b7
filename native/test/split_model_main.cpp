// Usage: split-model FILE STEM. Writes three parts; the first has the metadata and no tensors.

#include "engine/types.h"
#include "ggml.h"
#include "gguf.h"
#include "llama.h"

int main(int argc, char** argv) {
  constexpr int kParts = 3;
  if (argc < 3) return 2;
  ggml_context* tensors = nullptr;
  const gguf_context* whole = gguf_init_from_file(argv[1], {false, &tensors});
  const int count = static_cast<int>(gguf_get_n_tensors(whole));
  for (int index = 0; index < kParts; index++) {
    const llamaloop::Owned<gguf_context, gguf_free> part(gguf_init_empty());
    if (index == 0) gguf_set_kv(part.get(), whole);
    gguf_set_val_u16(part.get(), "split.no", index);
    gguf_set_val_u16(part.get(), "split.count", kParts);
    gguf_set_val_i32(part.get(), "split.tensors.count", count);
    for (int i = 0; i < count; i++) {
      if (index == 1 + i % (kParts - 1))
        gguf_add_tensor(part.get(), ggml_get_tensor(tensors, gguf_get_tensor_name(whole, i)));
    }
    char path[4096];
    llama_split_path(path, sizeof path, argv[2], index, kParts);
    if (!gguf_write_to_file(part.get(), path, false)) return 1;
  }
}
