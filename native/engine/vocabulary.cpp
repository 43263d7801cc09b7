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

void cut_long_runs(std::string_view text, std::vector<size_t>& cuts) {
  int kind = 0;
  size_t start = 0;
  for (size_t i = 0; i < text.size(); i++) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const int next = byte >= 0x80         ? kind
                     : std::isalpha(byte) ? 1
                     : std::isdigit(byte) ? 2
                     : byte <= ' '        ? 3
                                          : 4;
    if (next != kind) {
      kind = next;
      start = i;
    } else if (i - start >= kLongestRun && starts_character(text[i])) {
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

Tokens Vocabulary::tokenize(const std::vector<Span>& spans) const {
  Tokens tokens;
  for (const Span& span : spans) {
    if (const Token* token = std::get_if<Token>(&span)) {
      tokens.push_back(*token);
    } else {
      append_text(std::get<std::string>(span), false, tokens);
    }
  }
  return tokens;
}

Tokens Vocabulary::tokenize_continuation(std::string_view text) const {
  Tokens tokens;
  append_text(text, true, tokens);
  return tokens;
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
