#include "engine/prefix_match.h"

#include <algorithm>

namespace llamaloop {

PrefixMatch match_ids(const Tokens& prompt, const Tokens& cached) {
  const size_t length =
      std::mismatch(prompt.begin(), prompt.end() - 1, cached.begin(), cached.end()).first - prompt.begin();
  return {length, length, length};
}

PrefixMatch match_text(const Vocabulary& vocabulary, const Tokens& prompt, const Tokens& cached) {
  PrefixMatch match = match_ids(prompt, cached);
  size_t i = match.prompt, j = match.cached;
  std::string_view ours, theirs;  // what is left of the last token taken from each side
  while (true) {
    if (ours.empty() && theirs.empty()) {
      for (; i + 1 < prompt.size() && j < cached.size() && prompt[i] == cached[j]; j++) i++;
      match.prompt = i;
      match.cached = j;
    }
    if (ours.empty()) {
      if (i + 1 >= prompt.size() || vocabulary.is_reserved(prompt[i])) return match;
      ours = vocabulary.piece(prompt[i++]);
    }
    if (theirs.empty()) {
      if (j >= cached.size() || vocabulary.is_reserved(cached[j])) return match;
      theirs = vocabulary.piece(cached[j++]);
    }
    const size_t common = std::min(ours.size(), theirs.size());
    if (ours.substr(0, common) != theirs.substr(0, common)) return match;
    ours.remove_prefix(common);
    theirs.remove_prefix(common);
  }
}

}  // namespace llamaloop
