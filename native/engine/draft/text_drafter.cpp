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
constexpr float kSeriousRival = 0.2f;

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

using Renames = std::unordered_map<Token, Token>;

size_t match_length(const Tokens& tail, const Tokens& source, size_t next, const Renames& renames) {
  const auto is_same = [&](Token written, Token original) {
    if (written == original) return true;
    const auto renamed = renames.find(original);
    return renamed != renames.end() && renamed->second == written;
  };
  const auto before = std::make_reverse_iterator(source.begin() + next);
  return std::mismatch(tail.rbegin(), tail.rend(), before, source.rend(), is_same).first - tail.rbegin();
}

// The longest whose next token is allowed, and of those the closest to `expected`. A scan takes microseconds
// at any context size, so there is no index to maintain.
template <class Allows>
Match best_match(const Tokens& tail, const Tokens& source, size_t first, size_t end, size_t expected,
                 const Renames& renames, Allows allows) {
  const auto distance = [&](size_t next) { return std::max(next, expected) - std::min(next, expected); };
  const bool is_rename =
      std::any_of(renames.begin(), renames.end(), [&](auto entry) { return entry.second == tail.back(); });
  Match best{expected, 0};
  first = std::max<size_t>(first, 1);
  // From the closer end, so that a text of repeats is not matched at every token.
  for (size_t step = 0; first + step < end; step++) {
    const size_t next = expected >= end ? end - 1 - step : first + step;
    if (best.length == tail.size() && distance(next) >= distance(best.next)) break;
    if (source[next - 1] != tail.back() && !is_rename) continue;
    const size_t length = match_length(tail, source, next, renames);
    const bool is_better =
        length > best.length || (length == best.length && distance(next) < distance(best.next));
    if (is_better && allows(source[next])) best = {next, length};
  }
  return best;
}

bool any_token(Token) { return true; }

struct Source {
  const Tokens& tokens;
  size_t size;
};

Source source_of(const Sequence& sequence, bool is_hints) {
  const Tokens& hints = sequence.request.draft_hints;
  return is_hints ? Source{hints, hints.size()} : Source{sequence.tokens, sequence.prompt_length()};
}

Match match_near(const CopyPlace& place, const Source& source, const Tokens& tail, size_t strayed) {
  const size_t expected = place.source + strayed;
  return best_match(tail, source.tokens, place.source, std::min(source.size, expected + kLargestChange),
                    expected, place.renames, any_token);
}

// A token that stands in another's place is a rename if the source goes on unchanged after it.
void learn_rename(CopyPlace& place, const Source& source, const Tokens& tail, size_t strayed) {
  if (strayed > 2 || place.source + strayed > source.size ||
      source.tokens[place.source + strayed - 1] != tail.back())
    return;
  if (strayed == 1) {
    place.renames.erase(tail.back());
  } else {
    place.renames[source.tokens[place.source]] = tail.end()[-2];
  }
}

}  // namespace

TextDrafter::TextDrafter() {
  for (size_t length = 0; length <= kMatchClasses; length++) {
    copy_rates_[length] = (length + 1.5) / (length + 2.0);
    text_rates_[length] = length / (length + 2.5);
    turning_rates_[length] = length / (length + 6.0);
    contested_rates_[length] = length / (length + 24.0);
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
    const Match match = best_match(tail, source, 0, source.size(), source.size(), {},
                                   [&](Token t) { return draft.allows(t); });
    if (match.length > length) token = source[match.next], length = match.length;
  };
  search(sequence.request.draft_hints);
  for (const Reply& reply : replies_) {
    if (reply.scope == sequence.request.scope) search(reply.tokens);
  }
  search(sequence.tokens);
  const std::optional<ScoredToken> rival = draft.best_offer();
  if (length == 0 || token == copied) return;
  const bool is_turning =
      draft.choice() ? draft.choice()->repeats == 0 : draft.size() == sequence.prompt_length();
  RateByMatch& rates = rival && rival->token != token && rival->score > kSeriousRival ? contested_rates_
                       : is_turning                                                   ? turning_rates_
                                                                                      : text_rates_;
  draft.offer(token, rates[std::min(length, kMatchClasses)]);
}

std::optional<Token> TextDrafter::offer_copy(Draft& draft, const Tokens& tail) {
  const auto found = places_.find(&draft.sequence());
  if (found == places_.end() || found->second.copied < kEstablishedCopy) return {};
  const CopyPlace& place = found->second;
  const Source source = source_of(draft.sequence(), place.is_in_hints);
  const size_t strayed = draft.size() - place.text;
  const Match match = match_near(place, source, tail, strayed);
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
  CopyPlace& place = places_[&sequence];
  for (size_t size = std::max(place.followed, sequence.prompt_length()) + 1; size <= text.size(); size++) {
    place.followed = size;
    const Tokens tail = tail_of(text, size);
    Match near;
    if (size - place.text > kLargestChange) place.copied = 0;
    if (place.copied > 0) {
      const Source source = source_of(sequence, place.is_in_hints);
      learn_rename(place, source, tail, size - place.text);
      near = match_near(place, source, tail, size - place.text);
    }
    for (const bool is_hints : {true, false}) {
      if (near.length + kTellingMatch > tail.size()) break;
      const Source source = source_of(sequence, is_hints);
      const Match far = best_match(tail, source.tokens, 0, source.size, 0, place.renames, any_token);
      if (far.length < near.length + kTellingMatch) continue;
      near = far;
      place.is_in_hints = is_hints;
      place.copied = std::max(place.copied, far.length);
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
