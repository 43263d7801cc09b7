// One block on disk, as FOLDER/PARENT/NAME.block. docs/cache.md has the format.
#pragma once

#include <optional>

#include "engine/cache/block.h"

namespace llamaloop::block_file {

using Path = std::filesystem::path;

Path path_of(const Path& folder, const Block& block);

// What the file says it holds, if that is a block with the same parent as `sibling`.
std::optional<Block> describe(const Path& path, const Block& sibling);
// Null unless the file is exactly what `write` made of this block.
StatePtr read(const Path& path, const Block& block);
// The file is whole or absent, and for its owner alone. Throws std::system_error.
void write(const Path& folder, const Block& block, const State& state);

// Deletes the least recently used blocks past the cap, and what killed processes left half written.
void trim_folder(const Path& folder, uint64_t cap_bytes);
void remove_older_formats(const Path& folder);

}  // namespace llamaloop::block_file
