#include "engine/draft/recent_words.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>

namespace llamaloop {
namespace {

constexpr size_t kRecentTokens = 160;
constexpr size_t kReplyTokens = 256;

bool is_letter(unsigned char byte) { return byte >= 0x80 || std::isalnum(byte); }
// These belong to a word only inside it, or at the start of a path.
bool is_joiner(char byte) { return std::string_view("_-./@:~").find(byte) != std::string_view::npos; }

bool has_at(const Draft& draft, size_t position, const Tokens& tokens, size_t count) {
  size_t equal = 0;
  while (equal < count && draft[position + equal] == tokens[equal]) equal++;
  return equal == count;
}

}  // namespace

RecentWords::RecentWords(const Sequence& sequence, const Vocabulary& vocabulary) : vocabulary_(vocabulary) {
  const auto& chunks = sequence.request.chunks;
  size_t end = chunks.empty() ? sequence.prompt_length() : chunks.back().end;
  const size_t first = std::max(sequence.stable_length, end - std::min(end, kRecentTokens));
  for (size_t i = chunks.size(); end > first;) {
    const size_t begin = std::max(first, i > 1 ? chunks[--i - 1].end : 0);
    read(sequence.tokens, begin, end);
    end = begin;
  }
}

void RecentWords::read(const Tokens& prompt, size_t begin, size_t end) {
  std::string text;
  std::unordered_map<size_t, Token> token_at;
  for (size_t i = begin; i < end; i++) {
    token_at[text.size()] = prompt[i];
    text +=
        is_image_cell(prompt[i]) || vocabulary_.is_reserved(prompt[i]) ? "\n" : vocabulary_.piece(prompt[i]);
  }
  for (size_t start = 0, stop; start < text.size(); start = stop + 1) {
    for (stop = start; stop < text.size() && (is_letter(text[stop]) || is_joiner(text[stop]));) stop++;
    size_t last = stop;
    while (last > start && is_joiner(text[last - 1])) last--;
    if (last == start) continue;
    const std::string word = text.substr(start, last - start);
    const size_t before = text.find_last_not_of(' ', start - 1);
    const bool opens_sentence = start == 0 || before == text.npos ||
                                std::string_view(".?!\n").find(text[before]) != std::string_view::npos;
    const bool is_name = std::any_of(word.begin() + opens_sentence, word.end(),
                                     [](unsigned char byte) { return byte < 0x80 && !std::islower(byte); });
    const auto next = token_at.find(last);
    Tokens tokens = vocabulary_.tokenize({word}, true);
    if (tokens.empty()) continue;
    words_.push_back({std::move(tokens), next == token_at.end() ? std::nullopt : std::optional(next->second),
                      is_name && word != "I"});
  }
}

std::optional<RecentWords::Begun> RecentWords::begun(const Draft& draft) const {
  const size_t reply = draft.size() - draft.sequence().prompt_length();
  std::optional<Begun> best;
  for (const Word& word : words_) {
    for (size_t count = std::min(word.tokens.size(), reply); count > (best ? best->written : 0); count--) {
      const size_t start = draft.size() - count;
      const std::string& before = vocabulary_.piece(draft[start - 1]);
      if (has_at(draft, start, word.tokens, count) && (before.empty() || !is_letter(before.back())))
        best = {&word, count};
    }
  }
  return best;
}

std::vector<const RecentWords::Word*> RecentWords::unused(const Draft& draft) const {
  const size_t first =
      std::max(draft.sequence().prompt_length(), draft.size() - std::min(draft.size(), kReplyTokens));
  std::vector<const Word*> found;
  for (const Word& word : words_) {
    bool is_out = !draft.allows(word.tokens[0]);
    for (size_t at = first; !is_out && at + word.tokens.size() <= draft.size(); at++)
      is_out = has_at(draft, at, word.tokens, word.tokens.size());
    if (!is_out) found.push_back(&word);
  }
  return found;
}

}  // namespace llamaloop
