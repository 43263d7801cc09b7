#include "engine/vocabulary.h"

#include <algorithm>
#include <cctype>
#include <stdexcept>

namespace llamaloop {
namespace {

// Some pre-tokenizers use std::regex, which recurses once for each character of a word and would
// overflow the stack. No natural text has a longer run of one kind of character.
constexpr size_t kLongestRun = 4096;

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

enum class Kind { kLetter, kDigit, kSpace, kSign, kUnknown };

// Beyond ASCII this knows the spaces, and the scripts that are written without them.
Kind kind_of(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0; };
  if (byte(0) < 0x80) {
    if (std::isalnum(byte(0))) return std::isdigit(byte(0)) ? Kind::kDigit : Kind::kLetter;
    return std::isspace(byte(0)) ? Kind::kSpace : Kind::kSign;
  }
  if (byte(0) >= 0xF0) return Kind::kUnknown;
  const int head = (byte(0) & 0x1F) << 6 | (byte(1) & 0x3F);
  const int point = byte(0) < 0xE0 ? head : head << 6 | (byte(2) & 0x3F);
  const auto within = [&](int first, int last) { return first <= point && point <= last; };
  const auto among = [&](std::u16string_view all) { return all.find(char16_t(point)) != all.npos; };
  if (within(0x2000, 0x200A) || among(u"\x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000")) return Kind::kSpace;
  const bool is_kana = within(0x3041, 0x3096) || within(0x30A1, 0x30FA);
  if (is_kana || within(0x4E00, 0x9FA5)) return Kind::kLetter;
  // The ideographic comma and full stop, and the full-width ! , . : ; ?
  return among(u"\u3001\u3002\uFF01\uFF0C\uFF0E\uFF1A\uFF1B\uFF1F") ? Kind::kSign : Kind::kUnknown;
}

void cut_long_runs(std::string_view text, std::vector<size_t>& cuts) {
  Kind kind = Kind::kSpace;
  size_t start = 0;
  for (size_t i = 0; i < text.size(); i++) {
    if (!starts_character(text[i])) continue;
    const Kind next = kind_of(text.substr(i));
    // An unknown character may go on with any run but one of spaces.
    if (next != kind && (next != Kind::kUnknown || kind == Kind::kSpace)) {
      kind = next;
      start = i;
    } else if (i - start >= kLongestRun) {
      cuts.push_back(start = i);
    }
  }
}

}  // namespace

Vocabulary::Vocabulary(const llama_vocab* vocab) : vocab_(vocab), pieces_(llama_vocab_n_tokens(vocab)) {
  reserved_.resize(pieces_.size());
  for (Token token = 0; token < size(); token++) {
    std::string& piece = pieces_[token];
    piece.resize(-llama_token_to_piece(vocab, token, nullptr, 0, 0, true));
    llama_token_to_piece(vocab, token, piece.data(), static_cast<int>(piece.size()), 0, true);
    const int hidden = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN | LLAMA_TOKEN_ATTR_UNUSED;
    reserved_[token] = (llama_vocab_get_attr(vocab, token) & hidden) || ends_reply(token) || piece.empty();
  }
  Tokens probe;
  append_run("a", false, probe);
  adds_space_ =
      llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_WPM && !probe.empty() && piece(probe[0])[0] == ' ';
}

void Vocabulary::reserve(const Tokens& tokens) {
  for (Token token : tokens) {
    if (!contains(token)) throw std::invalid_argument("a reserved token is outside the vocabulary");
    reserved_[token] = true;
    if (llama_vocab_get_attr(vocab_, token) & LLAMA_TOKEN_ATTR_USER_DEFINED) {
      reserved_words_.push_back(piece(token));
    }
  }
}

std::pair<Tokens, Tokens> Vocabulary::frame() const {
  Tokens all(8);
  all.resize(std::max(0, llama_tokenize(vocab_, "", 0, all.data(), 8, true, false)));
  const bool opens =
      !all.empty() && (llama_vocab_get_add_bos(vocab_) || llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_WPM);
  return {Tokens(all.begin(), all.begin() + opens), Tokens(all.begin() + opens, all.end())};
}

Tokens Vocabulary::tokenize(const std::vector<Span>& spans, bool continues) const {
  Tokens tokens;
  for (const Span& span : spans) {
    if (const Token* token = std::get_if<Token>(&span)) {
      tokens.push_back(*token);
    } else {
      append_text(std::get<std::string>(span), continues, tokens);
    }
  }
  return tokens;
}

Tokens Vocabulary::suppressed() const {
  int32_t count = 0;
  const Token* first = llama_vocab_get_suppress_tokens(vocab_, &count);
  return Tokens(first, first + count);
}

void Vocabulary::append_text(std::string_view text, bool continues, Tokens& out) const {
  std::vector<size_t> cuts{text.size()};
  cut_long_runs(text, cuts);
  for (const std::string& word : reserved_words_) {
    for (size_t at = text.find(word); at != text.npos; at = text.find(word, at + 1)) {
      size_t inside = at + 1;
      while (inside < text.size() && !starts_character(text[inside])) inside++;
      cuts.push_back(inside);
    }
  }
  std::sort(cuts.begin(), cuts.end());
  size_t start = 0;
  for (size_t cut : cuts) {
    if (cut > start) append_run(text.substr(start, cut - start), continues || start > 0, out);
    start = cut;
  }
}

void Vocabulary::append_run(std::string_view text, bool continues, Tokens& out) const {
  // A control character takes the added space and merges with nothing; both are then dropped.
  const bool shielded = continues && adds_space_;
  const std::string input = (shielded ? "\x02" : "") + std::string(text);
  const int length = static_cast<int>(input.size());
  Tokens tokens(input.size() + 4);
  int count = llama_tokenize(vocab_, input.data(), length, tokens.data(), length + 4, false, false);
  if (count < 0) {
    tokens.resize(-count);
    count = llama_tokenize(vocab_, input.data(), length, tokens.data(), -count, false, false);
  }
  int first = 0;
  for (size_t dropped = 0; shielded && dropped < 2 && first < count; first++) {
    dropped += piece(tokens[first]).size();
  }
  out.insert(out.end(), tokens.begin() + first, tokens.begin() + count);
}

}  // namespace llamaloop
