#include "engine/draft/text_drafter.h"

#include <algorithm>

namespace llamaloop {
namespace {

constexpr size_t kLongestMatch = 32;
constexpr size_t kRememberedTokens = 16384;
// A reply is remembered with the end of its prompt, so that its opening can be guessed too.
constexpr size_t kLeadInTokens = 4;
// A match this long shows the place in a source, and this many copied tokens make the reply a copy.
constexpr size_t kTellingMatch = 3, kEstablishedCopy = 8;
// The largest insertion or deletion that a place survives.
constexpr size_t kLargestChange = 64;

// `source[next]` follows `length` tokens that the text ends in too.
struct Match {
  size_t next = 0, length = 0;
};

template <class Text>
Tokens tail_of(const Text& text, size_t size) {
  Tokens tail;
  for (size_t i = size - std::min(size, kLongestMatch); i < size; i++) tail.push_back(text[i]);
  return tail;
}

size_t match_length(const Tokens& tail, const Tokens& source, size_t next) {
  const auto before = std::make_reverse_iterator(source.begin() + next);
  return std::mismatch(tail.rbegin(), tail.rend(), before, source.rend()).first - tail.rbegin();
}

// The last of the longest. A scan takes microseconds at any context size, so there is no index to maintain.
template <class Allows>
Match longest_match(const Tokens& tail, const Tokens& source, size_t end, Allows allows) {
  Match best;
  for (size_t next = end; next-- > 1 && best.length < tail.size();) {
    if (source[next - 1] != tail.back()) continue;
    const size_t length = match_length(tail, source, next);
    if (length > best.length && allows(source[next])) best = {next, length};
  }
  return best;
}

// The longest after `first`, and of those the closest to `expected`.
Match nearest_match(const Tokens& tail, const Tokens& source, size_t first, size_t expected, size_t end) {
  const auto distance = [&](size_t next) { return std::max(next, expected) - std::min(next, expected); };
  Match best{expected, 0};
  for (size_t next = first; next < std::min(end, expected + kLargestChange); next++) {
    const size_t length = match_length(tail, source, next);
    if (length > best.length || (length == best.length && distance(next) < distance(best.next)))
      best = {next, length};
  }
  return best;
}

struct Source {
  const Tokens& tokens;
  size_t size;
};

Source source_of(const Sequence& sequence, bool is_hints) {
  const Tokens& hints = sequence.request.draft_hints;
  return is_hints ? Source{hints, hints.size()} : Source{sequence.tokens, sequence.prompt_length()};
}

}  // namespace

TextDrafter::TextDrafter() {
  for (size_t length = 0; length <= kMatchClasses; length++) {
    copy_rates_[length] = (length + 1.5) / (length + 2.0);
    text_rates_[length] = length / (length + 2.5);
    turning_rates_[length] = length / (length + 6.0);
  }
}

void TextDrafter::offer(const std::vector<Draft*>& drafts) {
  for (Draft* draft : drafts) offer_one(*draft);
}

void TextDrafter::offer_one(Draft& draft) {
  const Sequence& sequence = draft.sequence();
  const Tokens tail = tail_of(draft, draft.size());
  const std::optional<Token> copied = offer_copy(draft, tail);
  Token token = 0;
  size_t length = 0;
  const auto search = [&](const Tokens& source) {
    if (length == tail.size()) return;
    const Match match = longest_match(tail, source, source.size(), [&](Token t) { return draft.allows(t); });
    if (match.length > length) token = source[match.next], length = match.length;
  };
  search(sequence.request.draft_hints);
  for (const Reply& reply : replies_) {
    if (reply.scope == sequence.request.scope) search(reply.tokens);
  }
  search(sequence.tokens);
  if (length == 0 || token == copied) return;
  const bool is_turning = copied || (draft.choice() && draft.choice()->repeats == 0);
  draft.offer(token, (is_turning ? turning_rates_ : text_rates_)[std::min(length, kMatchClasses)]);
}

std::optional<Token> TextDrafter::offer_copy(Draft& draft, const Tokens& tail) {
  const auto found = places_.find(&draft.sequence());
  if (found == places_.end() || found->second.copied < kEstablishedCopy) return {};
  const Place& place = found->second;
  const Source source = source_of(draft.sequence(), place.is_in_hints);
  const size_t strayed = draft.size() - place.text;
  const Match match = nearest_match(tail, source.tokens, place.source, place.source + strayed, source.size);
  // With nothing to match, the change may be a word for a word, unless it has gone on for longer.
  if (match.next >= source.size || (match.length == 0 && strayed > draft.tokens().size() + 2)) return {};
  const Token token = source.tokens[match.next];
  if (const auto renamed = place.renames.find(token); renamed != place.renames.end()) {
    draft.offer(renamed->second, rename_rate_);
    return renamed->second;
  }
  draft.offer(token, copy_rates_[std::min(match.length, kMatchClasses)]);
  return draft.allows(token) ? std::optional(token) : std::nullopt;
}

void TextDrafter::note_step(const Sequence& sequence, size_t, int) {
  const Tokens& text = sequence.tokens;
  Place& place = places_[&sequence];
  for (size_t size = std::max(place.followed, sequence.prompt_length()) + 1; size <= text.size(); size++) {
    place.followed = size;
    const Tokens tail = tail_of(text, size);
    Match near;
    if (size - place.text > kLargestChange) place.copied = 0;
    if (place.copied > 0) {
      const Source source = source_of(sequence, place.is_in_hints);
      const size_t expected = place.source + size - place.text;
      if (size == place.text + 1 && place.source < source.size) {
        const Token original = source.tokens[place.source];
        original == tail.back() ? void(place.renames.erase(original))
                                : void(place.renames[original] = tail.back());
      }
      near = nearest_match(tail, source.tokens, place.source, expected, source.size);
    }
    if (near.length < kTellingMatch) {
      for (const bool is_hints : {true, false}) {
        const Source source = source_of(sequence, is_hints);
        const Match far = longest_match(tail, source.tokens, source.size, [](Token) { return true; });
        if (far.length < near.length + kTellingMatch + (place.copied > 0)) continue;
        near = far;
        place.is_in_hints = is_hints;
        place.copied = far.length;
      }
    }
    if (near.length < kTellingMatch) continue;
    place.source = near.next;
    place.text = size;
    place.copied++;
  }
}

void TextDrafter::note_end(const Sequence& sequence) {
  places_.erase(&sequence);
  if (sequence.generated == 0) return;
  const Tokens& text = sequence.tokens;
  const size_t length = std::min({sequence.generated + kLeadInTokens, text.size(), kRememberedTokens});
  replies_.push_front({sequence.request.scope, Tokens(text.end() - length, text.end())});
  for (remembered_tokens_ += length; remembered_tokens_ > kRememberedTokens; replies_.pop_back()) {
    remembered_tokens_ -= replies_.back().tokens.size();
  }
}

}  // namespace llamaloop
