#pragma once

#include <list>

#include "engine/cache/block.h"

namespace llamaloop {

// The tokens of recent requests, kept apart from their cells. They show where prompts diverge, and
// whether a miss was the prompt's doing or the cache's.
class SeenTexts {
 public:
  struct Match {
    size_t length = 0;
    bool differs = false;  // otherwise one of the two texts ends there
  };

  Match closest(const Hash& key, const Tokens& prompt) const;
  void add(const Hash& key, const Tokens& tokens);

 private:
  struct Text {
    Hash key;
    Tokens tokens;
  };
  std::list<Text> texts_;  // newest first
};

}  // namespace llamaloop
