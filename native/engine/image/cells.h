// An image's embeddings take cells as tokens do. In a text they stand as negative tokens, made from the
// image's hash, so that every cache matches images as it matches words.
#pragma once

#include <algorithm>

#include "engine/types.h"

namespace llamaloop {

// With M-RoPE an image takes fewer positions than cells. The cells past that number have this bit.
constexpr Token kTakesNoPosition = 1 << 30;

inline bool is_image_cell(Token token) { return token < 0; }

inline Token image_cell(uint32_t hash, bool takes_position) {
  return static_cast<Token>(1u << 31 | (takes_position ? 0 : kTakesNoPosition) | hash >> 2);
}

// The last length up to `length` at which a text ends in a token. Image cells may see each other, and share a
// position, so a cache is cut nowhere else.
inline size_t cut_point(const Tokens& text, size_t length) {
  while (length > 0 && is_image_cell(text[length - 1])) length--;
  return length;
}

// Of the token at `index`, or of the image that starts there.
inline size_t position_at(const Tokens& text, size_t index) {
  return index - std::count_if(text.begin(), text.begin() + index,
                               [](Token token) { return token < 0 && (token & kTakesNoPosition); });
}

}  // namespace llamaloop
