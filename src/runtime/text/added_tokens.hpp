#pragma once

#include <algorithm>
#include <kvpress/core/token.hpp>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/unicode.hpp"

namespace kvpress::detail {

/// Tokens that are found in the text before it is split into words. The leftmost match wins, then the longest.
class AddedTokens {
 public:
  struct Token {
    TokenId id;
    bool strips_left;
    bool strips_right;
  };

  void add(std::string_view content, Token token) {
    size_t node = 0;
    for (const char byte : content) {
      node = nodes_[node].next.try_emplace(byte, nodes_.size()).first->second;
      if (node == nodes_.size()) nodes_.emplace_back();
    }
    if (node != 0) nodes_[node].token = token;
  }

  bool is_empty() const { return nodes_.size() == 1; }

  /// The longest token that `text` starts with, or null, and its size.
  std::pair<const Token*, size_t> longest_match(std::string_view text) const {
    std::pair<const Token*, size_t> best{nullptr, 0};
    const Node* node = nodes_.data();
    for (size_t i = 0; i < text.size(); ++i) {
      const auto found = node->next.find(text[i]);
      if (found == node->next.end()) break;
      node = &nodes_[found->second];
      if (node->token) best = {&*node->token, i + 1};
    }
    return best;
  }

  /// Appends the tokens found to `tokens`, and calls `between(text, offset)` for the non-empty text around them.
  void split(std::string_view text, std::vector<TokenId>& tokens, const auto& between) const {
    size_t done = 0;
    size_t spaces_end = 0;  // A token can be white space itself, and must not read the rest of its run anew.
    for (size_t start = 0; start < text.size();) {
      const auto [token, size] = longest_match(text.substr(start));
      if (token == nullptr) {
        ++start;
        continue;
      }
      std::string_view before = text.substr(done, start - std::min(start, done));
      if (token->strips_left) before = trim_right(before);
      if (!before.empty()) between(before, done);
      tokens.push_back(token->id);
      start += size;
      if (token->strips_right) spaces_end = text.size() - trim_left(text.substr(std::max(start, spaces_end))).size();
      done = token->strips_right ? spaces_end : start;
    }
    if (done < text.size()) between(text.substr(done), done);
  }

 private:
  struct Node {
    std::map<char, size_t> next;
    std::optional<Token> token;
  };

  std::vector<Node> nodes_{1};
};

}  // namespace kvpress::detail
