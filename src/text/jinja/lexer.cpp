#include "text/jinja/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text();
      if (!rest_.empty()) read_tag();
    }
    emit(Token::end, "the end");
    return std::move(tokens_);
  }

 private:
  void emit(Token::Kind kind, std::string_view spelling) { tokens_.push_back({kind, std::string(spelling), line_}); }
  [[noreturn]] void refuse(std::string_view reason) const { detail::fail("line {}: {}", line_, reason); }

  std::string_view advance(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_spaces() { advance(rest_.size() - detail::trim_left(rest_).size()); }

  void read_text() {
    size_t open = rest_.find('{');
    while (open != rest_.npos && rest_.substr(open + 1, 1).find_first_of("{%#") != 0) open = rest_.find('{', open + 1);
    const bool began_line = at_line_start_;
    std::string_view text = advance(open);
    const std::string_view control = rest_.size() > 2 ? rest_.substr(2, 1) : "";
    if (control == "-") {
      text = detail::trim_right(text);
    } else if (!rest_.empty() && rest_[1] != '{' && control != "+") {
      const size_t indent = text.find_last_not_of(" \t") + 1;
      if (indent == 0 ? began_line : text[indent - 1] == '\n') text = text.substr(0, indent);
    }
    if (!text.empty()) emit(Token::text, text);
  }

  void read_tag() {
    const std::string_view open = advance(2);
    const std::string_view close = open == "{{" ? "}}" : open == "{%" ? "%}" : "#}";
    if (rest_.starts_with('-') || rest_.starts_with('+')) advance(1);
    if (open == "{#") {
      const size_t end = rest_.find(close);
      if (end == rest_.npos) refuse("a comment is not closed");
      advance(end > 0 && rest_[end - 1] == '-' ? end - 1 : end);
    } else {
      emit(Token::symbol, open);
      read_code(close);
      emit(Token::symbol, close);
    }
    const char control = rest_[0];
    advance(rest_.find(close) + 2);
    if (control == '-') skip_spaces();
    if (control != '+' && open != "{{" && rest_.starts_with('\n')) advance(1);
  }

  void read_code(std::string_view close) {
    for (int braces = 0;;) {
      skip_spaces();
      if (rest_.empty()) refuse(fmt::format("expected {}", close));
      const auto first = static_cast<unsigned char>(rest_[0]);
      if (braces <= 0 && rest_.substr(first == '-' || first == '+' ? 1 : 0).starts_with(close)) return;
      if (first == '"' || first == '\'') {
        read_string();
      } else if (std::isalnum(first) != 0 || first == '_') {
        const auto* const end =
            std::ranges::find_if(rest_, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
        emit(std::isdigit(first) != 0 ? Token::integer : Token::name, advance(end - rest_.begin()));
      } else {
        const std::string_view two = rest_.substr(0, 2);
        emit(Token::symbol, advance(two == "==" || two == "!=" || two == "<=" || two == ">=" || two == "//" ? 2 : 1));
        braces += first == '{' ? 1 : first == '}' ? -1 : 0;
      }
    }
  }

  void read_string() {
    const char quote = advance(1)[0];
    std::string text;
    while (!rest_.starts_with(quote)) {
      if (rest_.size() < 2) refuse("a string is not closed");
      const char letter = advance(1)[0];
      if (letter == '\\') {
        read_escape(text);
      } else {
        text += letter;
      }
    }
    advance(1);
    emit(Token::string, text);
  }

  void read_escape(std::string& text) {
    const char kind = advance(1)[0];
    if (const size_t index = std::string_view("ntr\\'\"").find(kind); index != rest_.npos) {
      text += "\n\t\r\\'\""[index];
    } else if (kind == 'x' || kind == 'u' || kind == 'U') {
      const std::string_view digits = advance(kind == 'x' ? 2 : kind == 'u' ? 4 : 8);
      uint32_t code = 0;
      if (std::from_chars(digits.begin(), digits.end(), code, 16).ptr != digits.end()) refuse("a malformed escape");
      detail::append_utf8(text, code);
    } else if (kind != '\n') {
      text += {'\\', kind};
    }
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

Tokens::Tokens(std::string_view source) {
  std::string text = detail::replace_all(detail::replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  tokens_ = Lexer(text).run();
}

const Token& Tokens::take() {
  if (peek().kind == Token::end) refuse("the template ends too early");
  return tokens_[next_++];
}

bool Tokens::is(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::name || token.kind == Token::symbol) && token.spelling == word;
}

bool Tokens::accept(std::string_view word) {
  const bool found = is(word);
  next_ += found ? 1 : 0;
  return found;
}

void Tokens::expect(std::string_view word) {
  if (!accept(word)) refuse(fmt::format("expected {}, but found {:?}", word, peek().spelling.substr(0, 40)));
}

std::string Tokens::take_name() {
  if (peek().kind != Token::name) refuse(fmt::format("expected a name, but found {:?}", peek().spelling.substr(0, 40)));
  return take().spelling;
}

void Tokens::refuse(std::string_view reason) const { detail::fail("line {}: {}", peek().line, reason); }

}  // namespace kvpress::jinja
