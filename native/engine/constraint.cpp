#include "engine/constraint.h"

#include <algorithm>
#include <stdexcept>

#ifdef __linux__
#include <unistd.h>
#endif

namespace llamaloop {
namespace {

constexpr size_t kMostForcedTokens = 64;
constexpr char kSpecialTokenMark = '\xFF';

const uint32_t* as_unsigned(const Token* tokens) { return reinterpret_cast<const uint32_t*>(tokens); }

int check(LlgMatcher* matcher, int status) {
  if (const char* error = llg_matcher_get_error(matcher)) throw GrammarError(error);
  if (status < 0) throw GrammarError("the grammar failed without a reason");
  return status;
}

// Called from Rust, which no exception may enter.
size_t tokenize_for_grammar(const void* vocabulary, const uint8_t* bytes, size_t length, uint32_t* out,
                            size_t room) noexcept try {
  const Tokens tokens = static_cast<const Vocabulary*>(vocabulary)
                            ->tokenize({std::string(reinterpret_cast<const char*>(bytes), length)}, true);
  std::copy_n(tokens.begin(), std::min(room, tokens.size()), out);
  return tokens.size();
} catch (...) {
  return 0;
}

}  // namespace

Constraint::Constraint(LlgMatcher* matcher, double slow_mask_ms)
    : matcher_(matcher), slow_mask_ms_(slow_mask_ms) {
  checked(0);
}

int Constraint::checked(int status) { return check(matcher_.get(), status); }

Constraint::Mask Constraint::compute_mask(LlgMatcher* matcher) {
  const auto start = Clock::now();
  check(matcher, llg_matcher_compute_mask(matcher));
  const uint32_t* bits = llg_matcher_get_mask(matcher);
  return {{bits, bits + llg_matcher_get_mask_byte_size(matcher) / sizeof *bits}, milliseconds_since(start)};
}

const uint32_t* Constraint::allowed() {
  if (!has_mask_) mask_ = preparing_.valid() ? preparing_.get() : compute_mask(matcher_.get());
  has_mask_ = true;
  return mask_.bits.data();
}

uint64_t Constraint::mask_hash() const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(mask_.bits.data()), mask_.bits.size() * sizeof(uint32_t)});
}

void Constraint::prepare_mask() {
  if (has_mask_ || preparing_.valid()) return;
  preparing_ = std::async(std::launch::async, [matcher = matcher_.get()] {
#ifdef __linux__  // where a priority is the thread's own
    [[maybe_unused]] const int niceness = nice(5);
#endif
    return compute_mask(matcher);
  });
}

bool Constraint::is_preparing() const {
  return preparing_.valid() && preparing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Constraint::consume(const Token* tokens, size_t count) {
  if (count == 0) return;
  preparing_ = {};
  has_mask_ = false;
  checked(llg_matcher_consume_tokens(matcher_.get(), as_unsigned(tokens), count));
}

Tokens Constraint::forced() {
  uint32_t tokens[kMostForcedTokens];
  const size_t count = checked(llg_matcher_compute_ff_tokens(matcher_.get(), tokens, kMostForcedTokens));
  return Tokens(tokens, tokens + std::min(count, kMostForcedTokens));
}

size_t Constraint::valid_prefix(const Tokens& tokens) {
  if (tokens.empty()) return 0;
  return checked(llg_matcher_validate_tokens(matcher_.get(), as_unsigned(tokens.data()), tokens.size()));
}

void GrammarCompiler::build_tokenizer() {
  std::string bytes;
  std::vector<uint32_t> lengths, endings;
  for (Token token = 0; token < vocabulary_.size(); token++) {
    const size_t start = bytes.size();
    const std::string& piece = vocabulary_.piece(token);
    if (vocabulary_.is_reserved(token) && !piece.empty()) bytes += kSpecialTokenMark;
    bytes += piece;
    lengths.push_back(static_cast<uint32_t>(bytes.size() - start));
    if (vocabulary_.ends_reply(token)) endings.push_back(token);
  }
  if (endings.empty()) throw std::runtime_error("the model has no end-of-text token");

  LlgTokenizerInitV2 init{};
  init.struct_size = sizeof init;
  init.vocab_size = vocabulary_.size();
  init.token_lens = lengths.data();
  init.token_bytes = reinterpret_cast<const uint8_t*>(bytes.data());
  init.tok_eos = endings[0];
  init.tok_eos_extra = endings.data() + 1;
  init.tok_eos_extra_count = static_cast<uint32_t>(endings.size() - 1);
  init.tokenize_assumes_string = true;
  init.tokenize_fn = tokenize_for_grammar;
  init.tokenize_user_data = &vocabulary_;
  char error[512] = "";
  tokenizer_.reset(llg_new_tokenizer_v2(&init, error, sizeof error));
  if (!tokenizer_) throw std::runtime_error(error);
}

Constraint GrammarCompiler::compile(const std::string& lark, double slow_mask_ms) {
  {
    const std::lock_guard lock(building_);
    if (!tokenizer_) build_tokenizer();
  }
  if (lark.find('\0') != lark.npos) throw std::invalid_argument("a grammar cannot contain NUL");
  LlgConstraintInit init{};
  llg_constraint_init_set_defaults(&init, tokenizer_.get());
  // Logs and verbose errors would quote generated text.
  init.log_buffer_level = init.log_stderr_level = 0;
  init.limits.verbose_errors = false;
  return Constraint(llg_new_matcher(&init, "lark", lark.c_str()), slow_mask_ms);
}

}  // namespace llamaloop
