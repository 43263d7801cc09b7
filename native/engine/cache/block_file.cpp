#include "engine/cache/block_file.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>

namespace llamaloop::block_file {
namespace {

namespace fs = std::filesystem;

constexpr auto kAbandoned = std::chrono::minutes(10);

struct Header {
  char format[20] = "llamaloop-block";
  uint32_t version = 2;
  Block::Kind kind{};
  uint32_t tokens = 0;
  uint64_t bytes = 0;
  Hash name{}, checksum{};
};
static_assert(std::has_unique_object_representations_v<Header>);

template <class T>
bool read_into(std::istream& file, T* to, size_t count) {
  return bool(file.read(reinterpret_cast<char*>(to), count * sizeof(T)));
}

template <class T>
void write_from(std::ostream& file, const T* from, size_t count) {
  file.write(reinterpret_cast<const char*>(from), count * sizeof(T));
}

// Leaves `file` at the start of the state.
std::optional<Block> read_head(std::istream& file, const Path& path, const Block& sibling, Header& header) {
  const Header ours;
  if (!read_into(file, &header, 1) || std::memcmp(&header, &ours, offsetof(Header, kind)) != 0 ||
      header.tokens == 0 || header.tokens > kBlockTokens) {
    return {};
  }
  Tokens tokens(header.tokens);
  std::error_code gone;
  if (!read_into(file, tokens.data(), tokens.size()) ||
      fs::file_size(path, gone) - uint64_t(file.tellg()) != header.bytes || gone) {
    return {};
  }
  Block block(header.kind, sibling.parent, sibling.start, std::move(tokens));
  if (block.name != header.name || path.stem() != hex(block.name)) return {};
  return block;
}

void make_private_folder(const Path& folder) {
  if (fs::is_directory(folder)) return;
  if (folder.has_relative_path()) make_private_folder(folder.parent_path());
  if (fs::create_directory(folder)) fs::permissions(folder, fs::perms::owner_all);
}

}  // namespace

Path path_of(const Path& folder, const Block& block) {
  return folder / hex(block.parent) / (hex(block.name) + ".block");
}

std::optional<Block> describe(const Path& path, const Block& sibling) {
  std::ifstream file(path, std::ios::binary);
  Header header;
  return read_head(file, path, sibling, header);
}

StatePtr read(const Path& path, const Block& block) try {
  std::ifstream file(path, std::ios::binary);
  Header header;
  if (!read_head(file, path, block, header)) return nullptr;
  const auto state = std::make_shared<State>(header.bytes);
  const bool is_whole =
      read_into(file, state->bytes, state->size) && hash_of(state->bytes, state->size) == header.checksum;
  return is_whole ? state : nullptr;
} catch (const std::bad_alloc&) {
  return nullptr;
}

void write(const Path& folder, const Block& block, const State& state) {
  Header header;
  header.kind = block.kind;
  header.tokens = static_cast<uint32_t>(block.tokens.size());
  header.bytes = state.size;
  header.name = block.name;
  header.checksum = hash_of(state.bytes, state.size);

  const Path path = path_of(folder, block);
  const Path temporary = Path(path) += "." + std::to_string(std::random_device()()) + ".partial";
  make_private_folder(path.parent_path());
  try {
    std::ofstream file(temporary, std::ios::binary);
    if (file) fs::permissions(temporary, fs::perms::owner_read | fs::perms::owner_write);
    write_from(file, &header, 1);
    write_from(file, block.tokens.data(), block.tokens.size());
    write_from(file, state.bytes, state.size);
    file.close();
    if (!file) throw std::system_error(errno, std::generic_category());
    fs::rename(temporary, path);
  } catch (const std::system_error&) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
    throw;
  }
}

// Other processes use the folder too, so any file may be gone at any time.
void trim_folder(const Path& folder, uint64_t cap_bytes) {
  struct File {
    UseTime rank;
    uint64_t bytes;
    Path path;
  };
  std::vector<File> files;
  std::error_code error, gone;
  for (fs::recursive_directory_iterator at(folder, error), end; at != end && !error; at.increment(error)) {
    const File file{at->last_write_time(gone), at->file_size(gone), at->path()};
    if (gone) continue;
    if (file.path.extension() == ".block") files.push_back(file);
    if (file.path.extension() == ".partial" && file.rank < UseTime::clock::now() - kAbandoned)
      fs::remove(file.path, gone);
  }
  std::sort(files.begin(), files.end(), [](const File& a, const File& b) { return a.rank > b.rank; });
  uint64_t total = 0;
  for (const File& file : files) {
    if ((total += file.bytes) <= cap_bytes) continue;
    fs::remove(file.path, gone);
    fs::remove(file.path.parent_path(), gone);  // if it is empty
  }
}

void remove_older_formats(const Path& folder) {
  std::error_code error, gone;
  for (fs::directory_iterator at(folder, error), end; at != end && !error; at.increment(error)) {
    if (at->path().extension() == ".prefix") fs::remove(at->path(), gone);
  }
}

}  // namespace llamaloop::block_file
