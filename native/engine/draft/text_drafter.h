#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "engine/draft/drafter.h"

namespace llamaloop {

// Where a reply last agreed with the prompt or the hints.
struct CopyPlace {
  bool is_in_hints = false;
  size_t source = 0, text = 0;               // the lengths of both there
  size_t copied = 0;                         // tokens since the place was found
  size_t followed = 0;                       // the text's length when it was last looked at
  std::unordered_map<Token, Token> renames;  // what the reply wrote for a token of the source
};

// Guesses from where a text's last tokens occurred before: in itself, in its request's hints, or in earlier
// replies of the same scope. A reply that copies its prompt keeps its place there across changes.
class TextDrafter : public Drafter {
 public:
  TextDrafter();

  void offer(const std::vector<Draft*>& drafts) override;
  void note_step(const Sequence& sequence, size_t position, int row) override;
  void note_end(const Sequence& sequence) override;

 private:
  static constexpr size_t kMatchClasses = 12;
  using RateByMatch = std::array<HitRate, kMatchClasses + 1>;

  struct Reply {
    std::string scope;
    Tokens tokens;
  };

  void offer_one(Draft& draft);
  std::optional<Token> offer_copy(Draft& draft, const Tokens& tail);

  RateByMatch copy_rates_;
  RateByMatch text_rates_;
  RateByMatch turning_rates_;    // at the start of a reply, and where the grammar has just moved on
  RateByMatch contested_rates_;  // where another guess says otherwise
  HitRate rename_rate_{0.7};
  std::unordered_map<const Sequence*, CopyPlace> places_;
  std::deque<Reply> replies_;  // newest first
  size_t remembered_tokens_ = 0;
};

}  // namespace llamaloop
