#include <fstream>

#include "cache_rig.h"
#include "engine/cache/block_file.h"

namespace llamaloop::test {
namespace {

namespace fs = std::filesystem;

class Restart : public CacheTest {
 protected:
  // One request in the life of one engine.
  Update after_restart(const Request& request, const Levers& levers) {
    const Update reply = Rig(levers, GetParam(), 2048).run(request);
    expect_fresh_result(reply, request);
    return reply;
  }
  uint64_t bytes_on_disk() const {
    uint64_t bytes = 0;
    for (const auto& file : folder.blocks()) bytes += fs::file_size(file);
    return bytes;
  }
};
FOR_EVERY_KIND_OF_MEMORY(Restart);

TEST_P(Restart, KeepsTheStablePrefixAndNothingOfTheConversation) {
  const Request request = turn(random_text(random, 400));
  after_restart(request, with_disk(false, 0));
  const auto files = folder.blocks();
  EXPECT_EQ(after_restart(request, with_disk(false, 0)).tally.cached, system.size());
  fs::remove_all(folder.path);
  after_restart(turn(random_text(random, 20)), with_disk(false));
  EXPECT_EQ(folder.blocks(), files);
}

TEST_P(Restart, KeepsAConversationIfAsked) {
  Tokens history;
  for (int i = 0; i < 3; i++) {
    const size_t known = i == 0 ? 0 : system.size() + history.size() - 1;
    history = history + random_text(random, 150);
    const Update reply = after_restart(turn(history), with_disk(true));
    EXPECT_EQ(reply.tally.cached, known);
    history = history + reply.tokens;
  }
}

TEST_P(Restart, StoresSharedToolsOnceAndFindsThemUnderANewSystemText) {
  const Tokens tools = random_text(random, 1100);
  const auto in_folder = [&](Token name) {
    Request request = Rig::request(tools + Tokens(40, name) + random_text(random, 10), 2);
    request.chunks = {{1100, true}, {1140, true}, {1146, false}};
    return after_restart(request, with_disk(false)).tally.cached;
  };
  EXPECT_EQ(in_folder('p'), 0u);
  const uint64_t first = bytes_on_disk();
  EXPECT_EQ(in_folder('q'), 1100u);
  EXPECT_LT(bytes_on_disk(), first * 1.6);
}

TEST_P(Restart, KeepsToTheCap) {
  for (int i = 0; i < 12; i++) {
    system = random_text(random, 300);
    after_restart(turn(random_text(random, 10)), with_disk(false, 0, 500'000));
    EXPECT_LE(bytes_on_disk(), 500'000u);
  }
  EXPECT_EQ(after_restart(turn(random_text(random, 10)), with_disk(false)).tally.cached, system.size());
}

TEST_P(Restart, PaysOnlyTimeForADamagedPaddedOrForeignBlock) {
  Request request = turn(random_text(random, 20));
  request.cache_key = "other";
  after_restart(request, with_disk(false));
  const auto foreign = folder.blocks();
  const ScratchFolder elsewhere;
  fs::copy(foreign[0], elsewhere.path);
  fs::remove_all(folder.path);

  request.cache_key = "own";
  after_restart(request, with_disk(false));
  const std::function<void(const fs::path&)> harms[] = {
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) + (5ull << 30)); },
      [](const fs::path& file) { std::fstream(file).seekp(-9, std::ios::end) << "rot"; },
      [&](const fs::path& file) { fs::copy(elsewhere.path, file, fs::copy_options::overwrite_existing); },
  };
  for (const auto& harm : harms) {
    for (const fs::path& file : folder.blocks()) {
      harm(file);
      EXPECT_LT(after_restart(request, with_disk(false)).tally.cached, system.size());
      EXPECT_EQ(after_restart(request, with_disk(false)).tally.cached, system.size());
    }
  }
}

TEST(BlockFile, LetsNoChangedByteThrough) {
  const ScratchFolder folder;
  const Block block(Block::Kind::kCells, {1, 2}, 0, {7, 8, 9});
  State state(100);
  std::fill_n(state.bytes, state.size, 7);
  const fs::path path = block_file::path_of(folder.path, block);
  block_file::write(folder.path, block, state);
  ASSERT_TRUE(block_file::read(path, block));
  for (size_t at = 0; at < fs::file_size(path); at++) {
    block_file::write(folder.path, block, state);
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const char byte = char(file.seekg(at).get());
    file.seekp(at).put(byte ^ 0x10).flush();
    EXPECT_FALSE(block_file::read(path, block)) << at;
  }
}

}  // namespace
}  // namespace llamaloop::test
