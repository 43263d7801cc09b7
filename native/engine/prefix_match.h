#pragma once

#include "engine/vocabulary.h"

namespace llamaloop {

// The first `prompt` tokens of a prompt spell the same text as the first `cached` of a cached sequence.
struct PrefixMatch {
  size_t prompt = 0;
  size_t cached = 0;
  size_t identical = 0;  // up to here the ids are equal too
};

// Never covers the prompt's last token, whose logits are needed.
PrefixMatch match_ids(const Tokens& prompt, const Tokens& cached);

// A model may split a reply into other tokens than the tokenizer does when the reply comes back as
// history, so this compares bytes. Reserved tokens match only themselves.
PrefixMatch match_text(const Vocabulary& vocabulary, const Tokens& prompt, const Tokens& cached);

}  // namespace llamaloop
