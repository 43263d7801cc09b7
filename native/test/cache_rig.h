#pragma once

#include "rig.h"

namespace llamaloop::test {

struct ScratchFolder {
  ~ScratchFolder() { std::filesystem::remove_all(path); }
  std::vector<std::filesystem::path> blocks() const {
    std::vector<std::filesystem::path> found;
    std::error_code absent;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(path, absent)) {
      if (entry.is_regular_file()) found.push_back(entry.path());
    }
    std::sort(found.begin(), found.end());
    return found;
  }
  const std::string path = testing::TempDir() + "llamaloop-" + std::to_string(std::random_device()());
};

// Runs its tests on full attention, a sliding window, a recurrent state and a hybrid.
class CacheTest : public testing::TestWithParam<std::string> {
 protected:
  // `system` stands for a system prompt, and the last 4 tokens for a generation prompt.
  Request turn(const Tokens& rest, size_t max_tokens = 8) {
    Request request = Rig::request(system + rest, max_tokens);
    request.chunks = {{system.size(), true}, {request.prompt.size() - 4, false}};
    return request;
  }
  void expect_fresh_result(const Update& reply, const Request& request) {
    expect_same_reply(reply, reference.run(request));
  }
  Levers with_disk(bool keeps_conversations, size_t ram_bytes = 64 << 20, uint64_t disk_bytes = 64 << 20) {
    return {Reuse::kShared, true, true, ram_bytes, {folder.path, disk_bytes, keeps_conversations, {}}};
  }

  std::mt19937 random{1};
  Tokens system = random_text(random, 300);
  ScratchFolder folder;
  Rig reference{kNoLevers, GetParam(), 4096};
};

#define FOR_EVERY_KIND_OF_MEMORY(suite)                                                                    \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                        \
                           testing::Values("llama", "gemma3", "mamba", "lfm2", "qwen35", "llama_experts"), \
                           [](const auto& info) { return info.param; })

}  // namespace llamaloop::test
