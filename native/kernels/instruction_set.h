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

struct InstructionSet {
  const char* name;
  int panel_rows;  // how many rows of a weight matrix are interleaved
  Operation* multiply;
  Operation* attend;
};

extern const InstructionSet kAvx2, kAvxVnni, kAvx512Vnni;

// VNNI adds nothing to attention, so the wider sets share this one where their own does not apply.
Operation attend_avx2;

// Those that this build holds and this CPU runs, fastest first, ending in a null pointer.
const InstructionSet* const* native_instruction_sets();

}  // namespace llamaloop::kernels
