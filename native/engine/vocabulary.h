#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "engine/types.h"
#include "llama.h"

namespace llamaloop {

// A part of a prompt: a token that the template asked for, or text that stays text.
using Span = std::variant<Token, std::string>;

// Tokens and their bytes. After `reserve` it is read-only, and any thread may use it.
class Vocabulary {
 public:
  explicit Vocabulary(const llama_vocab* vocab);

  // Gives added tokens such as `<tool_call>` the standing of control tokens: text never yields
  // them, and a grammar allows them only by id.
  void reserve(const Tokens& tokens);

  int size() const { return static_cast<int>(pieces_.size()); }
  bool contains(Token token) const { return token >= 0 && token < size(); }
  const std::string& piece(Token token) const { return pieces_[token]; }
  bool is_reserved(Token token) const { return reserved_[token]; }
  bool ends_reply(Token token) const { return llama_vocab_is_eog(vocab_, token); }
  // Tokens that the model's makers rule out, such as the placeholders of images.
  Tokens suppressed() const;
  const llama_vocab* raw() const { return vocab_; }

  // The tokens that the model expects before and after a text.
  std::pair<Tokens, Tokens> frame() const;

  // `continues` is for the middle of a text, where SentencePiece must not add its leading space.
  Tokens tokenize(const std::vector<Span>& spans, bool continues = false) const;

 private:
  void append_text(std::string_view text, bool continues, Tokens& out) const;
  void append_run(std::string_view text, bool continues, Tokens& out) const;

  const llama_vocab* vocab_;
  std::vector<std::string> pieces_;
  std::vector<bool> reserved_;
  std::vector<std::string> reserved_words_;  // those that llama.cpp would find even in plain text
  bool adds_space_ = false;
};

}  // namespace llamaloop
