#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvpress::jinja {

struct Token {
  enum Kind { text, name, number, string, symbol, end };  ///< Symbols include "{{", "}}", "{%" and "%}".
  Kind kind;
  std::string spelling;
  int line;
};

/// A template's tokens, with white space removed as by trim_blocks and lstrip_blocks.
class Tokens {
 public:
  explicit Tokens(std::string_view source);

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  const Token& take();
  const Token& last_taken() const { return tokens_[next_ - 1]; }
  size_t position() const { return next_; }
  /// Whether the tokens taken since `position` use this variable before they set it.
  bool reads_since(size_t position, std::string_view name) const;
  /// Whether the token is this name or symbol.
  bool is(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string take_name();
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  std::vector<Token> tokens_;
  size_t next_ = 0;
};

}  // namespace kvpress::jinja
