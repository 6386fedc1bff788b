#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvpress::detail {

/// A parsed spec, or a part of one. It points into the text.
struct SpecNode {
  enum Kind { call, number, string, list };  ///< A bare word is a call without items.

  Kind kind = call;
  std::string key;   ///< If it was given as key=value.
  std::string text;  ///< A call's name, or a string's contents.
  double value = 0;
  std::vector<SpecNode> items;
  std::string_view source;

  bool is_bare_word() const { return kind == call && items.empty(); }
  bool is_word(std::string_view word) const;
};

SpecNode parse_spec(std::string_view spec);

/// In lower case, without underscores and dashes.
std::string fold_name(std::string_view name);

}  // namespace kvpress::detail
