#pragma once

#include <string>
#include <vector>

namespace llamaloop::test {

// Ids 0 to 255 are those bytes. Then come these, and then the markers.
enum : int { kEnd = 256, kStart, kMergedAb, kMergedAbc, kFirstMarker };
// The file lists this byte, which is in no UTF-8 text, as one that must not be sampled.
constexpr int kSuppressed = 0xFE;

// Writes a two-layer model with seeded random weights. The kind is "llama" (full attention),
// "gemma3" (sliding window), "llama_experts", "mamba" (recurrent), or "lfm2" or "qwen35" (hybrid).
// "llama_wide" has a cache of 1 MiB a token. Markers become added tokens.
void write_tiny_model(const std::string& path, const std::string& kind,
                      const std::vector<std::string>& markers = {});

}  // namespace llamaloop::test
