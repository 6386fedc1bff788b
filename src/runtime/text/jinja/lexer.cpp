#include "text/jinja/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "text/jinja/format.hpp"
#include "text/unicode.hpp"

namespace kvpress::jinja {
namespace {

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text(next_tag());
      if (!rest_.empty()) read_tag();
      if (drop_tag("raw")) read_raw();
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

  size_t next_tag() const {
    size_t open = rest_.find('{');
    while (open != rest_.npos && rest_.substr(open + 1, 1).find_first_of("{%#") != 0) open = rest_.find('{', open + 1);
    return open;
  }

  /// Whether the last tokens are `{% name %}`.
  bool after_tag(std::string_view name) const {
    const size_t size = tokens_.size();
    return size >= 3 && tokens_[size - 3].kind == Token::symbol && tokens_[size - 3].spelling == "{%" &&
           tokens_[size - 2].spelling == name && tokens_[size - 1].spelling == "%}";
  }

  bool drop_tag(std::string_view name) {
    const bool found = after_tag(name);
    if (found) tokens_.resize(tokens_.size() - 3);
    return found;
  }

  void read_raw() {
    for (size_t open = rest_.find("{%"); open != rest_.npos; open = rest_.find("{%", open + 2)) {
      const size_t inside = open + (rest_.substr(open + 2, 1).find_first_of("-+") == 0 ? 3 : 2);
      if (!detail::trim_left(rest_.substr(inside)).starts_with("endraw")) continue;
      read_text(open);
      read_tag();
      if (drop_tag("endraw")) return;
      break;
    }
    refuse("expected endraw");
  }

  /// Reads up to the tag at `open`.
  void read_text(size_t open) {
    const bool began_line = at_line_start_;
    std::string_view text = advance(open);
    const std::string_view control = rest_.size() > 2 ? rest_.substr(2, 1) : "";
    if (control == "-") {
      text = detail::trim_right(text);
    } else if (!rest_.empty() && rest_[1] != '{' && control != "+") {
      const size_t last_line = text.rfind('\n') + 1;
      const bool only_indents = (last_line > 0 || began_line) && detail::trim_left(text.substr(last_line)).empty();
      if (only_indents) text = text.substr(0, last_line);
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
      advance(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    } else {
      emit(Token::symbol, open);
      read_code(close);
      emit(Token::symbol, close);
    }
    const char control = rest_[0];
    advance(rest_.find(close) + 2);
    if (control == '-') skip_spaces();
    if (control != '+' && open != "{{" && !after_tag("raw") && rest_.starts_with('\n')) advance(1);
  }

  void read_code(std::string_view close) {
    for (int braces = 0;;) {
      skip_spaces();
      if (rest_.empty()) refuse(fmt::format("expected {}", close));
      const auto first = static_cast<unsigned char>(rest_[0]);
      if (braces <= 0 && rest_.substr(first == '-' || first == '+' ? 1 : 0).starts_with(close)) return;
      if (first == '"' || first == '\'') {
        read_string();
      } else if (std::isdigit(first) != 0) {
        read_number();
      } else if (std::isalpha(first) != 0 || first == '_') {
        emit(Token::name, advance(end_of_word(0)));
      } else {
        const std::string_view two = rest_.substr(0, 2);
        const bool is_pair = two == "==" || two == "!=" || two == "<=" || two == ">=" || two == "//" || two == "**";
        emit(Token::symbol, advance(is_pair ? 2 : detail::first_character(rest_).size));
        braces += first == '{' ? 1 : first == '}' ? -1 : 0;
      }
    }
  }

  size_t end_of_word(size_t start) const {
    const auto ends = [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; };
    return std::find_if(rest_.begin() + start, rest_.end(), ends) - rest_.begin();
  }

  void read_number() {
    size_t end = end_of_word(0);
    const auto goes_on_with = [&](std::string_view marks) {
      return rest_.substr(end, 1).find_first_of(marks) == 0 &&
             rest_.substr(end + 1, 1).find_first_of("0123456789") == 0;
    };
    const bool is_index = tokens_.back().kind == Token::symbol && tokens_.back().spelling == ".";  // As in `pair.0.1`.
    if (!is_index && goes_on_with(".")) end = end_of_word(end + 1);
    if ((rest_[end - 1] == 'e' || rest_[end - 1] == 'E') && goes_on_with("+-")) end = end_of_word(end + 1);
    emit(Token::number, detail::replace_all(advance(end), "_", ""));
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
    if (const size_t octal = std::min(rest_.substr(0, 3).find_first_not_of("01234567"), size_t{3}); octal > 0) {
      read_code_point(text, octal, 8);
      return;
    }
    const detail::Character character = detail::first_character(rest_);
    const char kind = advance(character.size)[0];
    if (const size_t index = std::string_view("ntrabfv\\'\"").find(kind); index != rest_.npos) {
      text += "\n\t\r\a\b\f\v\\'\""[index];
    } else if (kind == 'x' || kind == 'u' || kind == 'U') {
      read_code_point(text, kind == 'x' ? 2 : kind == 'u' ? 4 : 8, 16);
    } else if (kind == 'N') {
      refuse("the escape \\N is not supported");
    } else if (character.code >= 0x80) {
      text += escape_code(character.code);  // Jinja spells it so before it reads the escapes.
    } else if (kind != '\n') {
      text += {'\\', kind};
    }
  }

  void read_code_point(std::string& text, size_t size, int base) {
    const std::string_view digits = advance(size);
    uint32_t code = 0;
    if (std::from_chars(digits.begin(), digits.end(), code, base).ptr != digits.end() || code > 0x10FFFF) {
      refuse("a malformed escape");
    }
    detail::append_utf8(text, code);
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

bool Tokens::reads_since(size_t position, std::string_view name) const {
  for (size_t i = position; i < next_; ++i) {
    if (tokens_[i].kind != Token::name || tokens_[i].spelling != name || tokens_[i - 1].spelling == ".") continue;
    return tokens_[i - 1].spelling != "set";
  }
  return false;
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
