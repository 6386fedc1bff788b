#include "press/spec.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t max_spec_bytes = 1 << 16;
constexpr int max_spec_depth = 32;

class Parser {
 public:
  explicit Parser(std::string_view spec) : spec_(spec) {}

  SpecNode whole() {
    SpecNode node = value(0);
    if (peek() != '\0' || at_ < spec_.size()) refuse("the end");
    return node;
  }

 private:
  [[noreturn]] void refuse(std::string_view expected) const {
    fail("press spec {:?}: expected {} at character {}", spec_.substr(0, 200), expected, at_ + 1);
  }

  char peek() {
    at_ = std::min(spec_.find_first_not_of(" \t\r\n", at_), spec_.size());
    return at_ < spec_.size() ? spec_[at_] : '\0';
  }

  bool accept(char symbol) {
    const bool found = peek() == symbol;
    at_ += found ? 1 : 0;
    return found;
  }

  SpecNode value(int depth) {
    if (depth > max_spec_depth) fail("a press spec may be nested at most {} levels deep", max_spec_depth);
    const char first = peek();
    const size_t start = at_;
    SpecNode node;
    if (accept('[')) {
      node = {.kind = SpecNode::list, .items = items(']', depth)};
    } else if (first == '"' || first == '\'') {
      node = {.kind = SpecNode::string, .text = string(first)};
    } else {
      node = word_or_number();
      if (node.kind == SpecNode::call && accept('(')) node.items = items(')', depth);
    }
    node.source = spec_.substr(start, at_ - start);
    return node;
  }

  SpecNode word_or_number() {
    const size_t start = at_;
    const auto belongs = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-' || c == '+';
    };
    while (at_ < spec_.size() && belongs(spec_[at_])) ++at_;
    const std::string_view word = spec_.substr(start, at_ - start);
    if (word.empty()) refuse("a name or a value");
    double number = 0;
    const auto [end, error] = std::from_chars(word.begin() + (word[0] == '+' ? 1 : 0), word.end(), number);
    if (error == std::errc() && end == word.end()) return {.kind = SpecNode::number, .value = number};
    return {.text = std::string(word)};
  }

  std::string string(char quote) {
    std::string text;
    for (++at_; at_ < spec_.size() && spec_[at_] != quote; ++at_) {
      if (spec_[at_] == '\\' && at_ + 1 < spec_.size() && (spec_[at_ + 1] == quote || spec_[at_ + 1] == '\\')) ++at_;
      text += spec_[at_];
    }
    if (!accept(quote)) refuse("a closing quote");
    return text;
  }

  std::vector<SpecNode> items(char close, int depth) {
    std::vector<SpecNode> result;
    while (!accept(close)) {
      SpecNode item = value(depth + 1);
      if (close == ')' && item.is_bare_word() && accept('=')) {
        std::string key = std::move(item.text);
        std::ranges::replace(key, '-', '_');
        item = value(depth + 1);
        item.key = std::move(key);
      }
      result.push_back(std::move(item));
      if (peek() != close && !accept(',')) refuse(fmt::format("',' or '{}'", close));
    }
    return result;
  }

  std::string_view spec_;
  size_t at_ = 0;
};

}  // namespace

bool SpecNode::is_word(std::string_view word) const { return is_bare_word() && fold_name(text) == word; }

SpecNode parse_spec(std::string_view spec) {
  if (spec.size() > max_spec_bytes) fail("a press spec may be at most 64 KiB long");
  return Parser(spec).whole();
}

std::string fold_name(std::string_view name) {
  std::string folded;
  for (const unsigned char c : name) {
    if (c != '_' && c != '-') folded += static_cast<char>(std::tolower(c));
  }
  return folded;
}

}  // namespace kvpress::detail
