#include "pages.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

namespace llamaloop::kernels {
namespace {

constexpr long kSize = 16 << 20;

long resident_bytes() {
  long total = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST(Pages, ReleasesAMappedFileAndKeepsItReadable) {
  const std::vector<char> contents(kSize, 7);
  FILE* file = std::tmpfile();
  ASSERT_EQ(write(fileno(file), contents.data(), kSize), kSize);
  char* mapped =
      static_cast<char*>(mmap(nullptr, kSize, PROT_READ, MAP_SHARED | MAP_POPULATE, fileno(file), 0));
  ASSERT_NE(mapped, MAP_FAILED);
  const long before = resident_bytes();
  release_mapped_pages(mapped + 1, kSize - 2);
  EXPECT_LT(resident_bytes(), before - kSize / 2);
  EXPECT_EQ(std::count(mapped, mapped + kSize, 7), kSize);
  munmap(mapped, kSize);
  std::fclose(file);
}

TEST(Pages, LeavesPrivateMemoryAlone) {
  const std::vector<char> contents(kSize, 7);
  release_mapped_pages(contents.data(), kSize);
  EXPECT_EQ(std::count(contents.begin(), contents.end(), 7), kSize);
}

}  // namespace
}  // namespace llamaloop::kernels
