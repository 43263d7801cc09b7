// The boundary between portable code and the files of isa/, which are built with their own CPU flags.
// Nothing here is inline: the linker could pick a copy with instructions that the CPU lacks.
#pragma once

#include <cstddef>

#include "ggml.h"

namespace llamaloop::kernels {

// What one context lends to its operations, one at a time.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Aligned to a cache line, with arbitrary contents, and valid until the next call. Throws std::bad_alloc.
  char* reserve(size_t bytes);

  // Every parallel region asks for exactly this many, as ggml's do: OpenMP then keeps one pool for both.
  int threads;

 private:
  char* memory_;
  size_t capacity_;
};

using Operation = void(ggml_tensor* node, Workspace& workspace);

// Recurrent layers are computed in bands of this many channels.
constexpr int kChannelBand = 64;

// The cache is read in whole tiles of this many cells, so that one word says which of them a token sees.
constexpr int kTileCells = 64;

// Whether an attention's keys and values are stored as its integers. If so, the fresh cells are yet to be.
struct CacheState {
  bool is_rounded;
  const int64_t* fresh_cells;
  int64_t fresh_count;
};

using AttentionOperation = void(ggml_tensor* node, const CacheState& state, Workspace& workspace);

struct InstructionSet {
  const char* name;
  int panel_rows;  // how many rows of a weight matrix are interleaved
  Operation* multiply;
  AttentionOperation* attend;
  Operation* compute_layer;
};

extern const InstructionSet kAvx2, kAvxVnni, kAvx512Vnni;

// The wider sets share these where they have none, or theirs does not apply.
AttentionOperation attend_avx2;
Operation compute_layer_avx2;

// Those that this build holds and this CPU runs, fastest first, ending in a null pointer.
const InstructionSet* const* native_instruction_sets();

}  // namespace llamaloop::kernels
