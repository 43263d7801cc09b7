#pragma once

#include "engine/draft/draft.h"

namespace llamaloop {

// The words of a prompt's last messages, as the model would spell them at the start of a value. There they
// lack the space before them, and so are other tokens than in the prompt.
class RecentWords {
 public:
  struct Word {
    Tokens tokens;
    std::optional<Token> next;  // the token after it in the prompt
    bool is_name;               // with a digit, a capital or a mark such as `/`, and not opening a sentence
  };

  struct Begun {
    const Word* word;
    size_t written;
  };

  RecentWords(const Sequence& sequence, const Vocabulary& vocabulary);

  // The word whose first tokens the draft ends in.
  std::optional<Begun> begun(const Draft& draft) const;
  // The words that may start next, and that the reply has not used. Those of the last message come first.
  std::vector<const Word*> unused(const Draft& draft) const;

 private:
  void read(const Tokens& prompt, size_t begin, size_t end);

  const Vocabulary& vocabulary_;
  std::vector<Word> words_;
};

}  // namespace llamaloop
