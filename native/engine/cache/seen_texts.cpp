#include "engine/cache/seen_texts.h"

#include <algorithm>

namespace llamaloop {
namespace {

constexpr size_t kMostTexts = 64;

}  // namespace

SeenTexts::Match SeenTexts::closest(const Hash& key, const Tokens& prompt) const {
  Match best;
  for (const Text& text : texts_) {
    if (text.key != key) continue;
    const size_t length = common_prefix(prompt, text.tokens);
    const bool differs = length < std::min(prompt.size(), text.tokens.size());
    if (length > best.length || (length == best.length && (!differs || length == 0)))
      best = {length, differs};
  }
  return best;
}

void SeenTexts::add(const Hash& key, const Tokens& tokens) {
  if (tokens.empty()) return;
  texts_.remove_if([&](const Text& text) {
    return text.key == key && common_prefix(text.tokens, tokens) == text.tokens.size();
  });
  texts_.push_front({key, tokens});
  if (texts_.size() > kMostTexts) texts_.pop_back();
}

}  // namespace llamaloop
