#include "data/literals.hpp"

#include <charconv>

#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// Each step gives nothing if the text is not what it reads.
class LiteralReader {
 public:
  explicit LiteralReader(std::string_view text) : rest_(text) {}

  std::optional<Json> whole() {
    std::optional<Json> result = value(0);
    return trim_left(rest_).empty() ? std::move(result) : std::nullopt;
  }

 private:
  bool accept(std::string_view symbol) {
    rest_ = trim_left(rest_);
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::optional<Json> value(int depth) {
    if (depth >= max_json_depth) return std::nullopt;
    if (accept("[")) return items("]", depth);
    if (accept("(")) return items(")", depth);
    if (accept("{")) return entries(depth);
    if (accept("'")) return quoted('\'');
    if (accept("\"")) return quoted('"');
    const std::string_view word = take(rest_.find_first_of(" \t\r\n,:()[]{}"));
    const bool is_wrapper = word == "array" || word == "list" || word.starts_with("np.");
    return is_wrapper && accept("(") ? wrapped(depth) : scalar(word);
  }

  /// Python puts commas between them, and numpy only white space.
  std::optional<Json> items(std::string_view closing, int depth) {
    Json list = Json::array();
    bool has_comma = false;
    while (!accept(closing)) {
      std::optional<Json> item = value(depth + 1);
      if (!item) return std::nullopt;
      list.push_back(std::move(*item));
      has_comma |= accept(",");
    }
    if (closing == ")" && !has_comma) return std::nullopt;  // "(5)" is no tuple.
    return list;
  }

  std::optional<Json> entries(int depth) {
    Json dict = Json::object();
    while (!accept("}")) {
      const std::optional<Json> key = value(depth + 1);
      if (!key || key->is_structured() || !accept(":")) return std::nullopt;
      std::optional<Json> item = value(depth + 1);
      if (!item) return std::nullopt;
      dict[key->is_string() ? key->get<std::string>() : key->dump()] = std::move(*item);
      accept(",");
    }
    return dict;
  }

  /// The first argument of `array([...], dtype=object)` or `np.str_('a')`.
  std::optional<Json> wrapped(int depth) {
    std::optional<Json> inner = value(depth + 1);
    if (accept(",") && accept("dtype=")) take(rest_.find(')'));
    return accept(")") ? std::move(inner) : std::nullopt;
  }

  static std::optional<Json> scalar(std::string_view word) {
    if (word == "None" || word == "null" || word == "nan" || word == "NaN") return Json();
    if (word == "True" || word == "False") return Json(word == "True");
    if (word.ends_with('.')) word.remove_suffix(1);  // numpy's 41.
    Json parsed = Json::parse(word, nullptr, /*allow_exceptions=*/false);
    if (!parsed.is_number() && !parsed.is_boolean()) return std::nullopt;
    const bool lost_digits = parsed.is_number_float() && word.find_first_of(".eE") == word.npos;
    return lost_digits ? Json(word) : std::move(parsed);
  }

  std::optional<Json> quoted(char quote) {
    std::string text;
    while (!rest_.empty()) {
      const char c = take(1)[0];
      if (c == quote) return Json(std::move(text));
      if (c != '\\') {
        text += c;
      } else if (rest_.empty() || !append_escape(text)) {
        break;
      }
    }
    return std::nullopt;
  }

  bool append_escape(std::string& text) {
    constexpr std::string_view letters = "\\/'\"nrtbf";
    constexpr std::string_view meanings = "\\/'\"\n\r\t\b\f";
    const char letter = take(1)[0];
    if (const size_t known = letters.find(letter); known != letters.npos) {
      text += meanings[known];
      return true;
    }
    if (letter != 'x' && letter != 'u' && letter != 'U') {  // Python keeps the backslash, as in '\pi'.
      text += {'\\', letter};
      return true;
    }
    uint32_t code = hexadecimal(letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
    if (code >= 0xD800 && code < 0xDC00 && take(2) == "\\u") {  // JSON spells large codes in two halves.
      const uint32_t low = hexadecimal(4);
      if (low >= 0xDC00 && low < 0xE000) code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    if (code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return false;
    append_utf8(text, code);
    return true;
  }

  /// Beyond Unicode if the digits are not there.
  uint32_t hexadecimal(size_t length) {
    const std::string_view digits = take(length);
    uint32_t code = 0;
    const char* const end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
    return static_cast<size_t>(end - digits.data()) == length ? code : UINT32_MAX;
  }

  std::string_view rest_;
};

}  // namespace

std::optional<Json> parse_literal(std::string_view text) {
  std::optional<Json> literal = LiteralReader(text).whole();
  return literal && literal->is_structured() ? std::move(literal) : std::nullopt;
}

}  // namespace kvpress::detail
