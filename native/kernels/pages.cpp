#include "pages.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#endif

namespace llamaloop::kernels {

#ifdef __linux__
namespace {

bool is_shared_and_read_only(uintptr_t begin, uintptr_t end) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t first, last;
    char access[5];
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s", &first, &last, access) != 3) break;
    if (begin < last) return first <= begin && end <= last && std::strcmp(access, "r--s") == 0;
  }
  return false;
}

}  // namespace

void prefer_huge_pages(void* memory, size_t size) { madvise(memory, size, MADV_HUGEPAGE); }

void release_mapped_pages(const void* memory, size_t size) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + size) / page * page;
  // On private memory the same advice would erase the contents.
  if (begin < end && is_shared_and_read_only(begin, end))
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}
#else
void prefer_huge_pages(void*, size_t) {}
void release_mapped_pages(const void*, size_t) {}
#endif

}  // namespace llamaloop::kernels
