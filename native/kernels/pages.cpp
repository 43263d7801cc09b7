#include "pages.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>
#endif

namespace llamaloop::kernels {

#ifdef __linux__
namespace {

constexpr size_t kHugePageBytes = 2 << 20;

struct Mapping {
  uintptr_t begin, end;
  std::filesystem::path file;
};

// On private memory, the advice that releases pages would erase them.
std::vector<Mapping> shared_read_only_mappings() {
  std::vector<Mapping> mappings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin, end;
    char access[5];
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s", &begin, &end, access) != 3) break;
    if (std::strcmp(access, "r--s") == 0)
      mappings.push_back({begin, end, line.substr(std::min(line.find('/'), line.size()))});
  }
  return mappings;
}

// Gives `advice` for the whole pages in a range.
void advise(uintptr_t begin, uintptr_t end, int advice) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), first = (begin + page - 1) / page * page,
                  last = end / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}

}  // namespace

void prefer_huge_pages(void* memory, size_t size) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(memory);
  if (size >= kHugePageBytes) advise(begin, begin + size, MADV_HUGEPAGE);
}

void release_mapped_pages(const void* memory, size_t size) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(memory), end = begin + size;
  for (const Mapping& mapping : shared_read_only_mappings()) {
    if (mapping.begin <= begin && end <= mapping.end) advise(begin, end, MADV_DONTNEED);
  }
}

void release_mapped_file(const std::string& path) {
  std::error_code gone;
  const std::filesystem::path folder = std::filesystem::canonical(path, gone).parent_path();
  for (const Mapping& mapping : shared_read_only_mappings()) {
    if (!gone && mapping.file.parent_path() == folder) advise(mapping.begin, mapping.end, MADV_DONTNEED);
  }
}
#else
void prefer_huge_pages(void*, size_t) {}
void release_mapped_pages(const void*, size_t) {}
void release_mapped_file(const std::string&) {}
#endif

}  // namespace llamaloop::kernels
