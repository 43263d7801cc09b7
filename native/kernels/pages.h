// Advice to the operating system about memory. None of it changes what the memory holds.
#pragma once

#include <cstddef>
#include <string>

namespace llamaloop::kernels {

// With huge pages, prefetches run on without page walks and loading takes fewer faults.
void prefer_huge_pages(void* memory, size_t size);

// If the range lies in a read-only shared mapping, as a model file does, takes it out of the resident set.
// It stays readable, and in the page cache.
void release_mapped_pages(const void* memory, size_t size);
// The same for all of a model's file, and for the files beside it, where its other parts are.
void release_mapped_file(const std::string& path);

}  // namespace llamaloop::kernels
