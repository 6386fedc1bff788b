#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/regex.hpp"

// Searches for the graders. The text must be valid UTF-8, and the results point into it.
namespace kvpress::detail {

inline std::vector<std::string_view> matches(const Regex& pattern, std::string_view text) {
  std::vector<std::string_view> found;
  pattern.split(text, [&](std::string_view piece, bool is_match) {
    if (is_match) found.push_back(piece);
  });
  return found;
}

/// Empty if there is none, as with last_match().
inline std::string_view first_match(const Regex& pattern, std::string_view text) {
  const std::vector<std::string_view> found = matches(pattern, text);
  return found.empty() ? "" : found.front();
}

inline std::string_view last_match(const Regex& pattern, std::string_view text) {
  const std::vector<std::string_view> found = matches(pattern, text);
  return found.empty() ? "" : found.back();
}

inline bool has_match(const Regex& pattern, std::string_view text) { return !first_match(pattern, text).empty(); }

inline std::string replaced(const Regex& pattern, std::string_view text, std::string_view replacement) {
  std::string result;
  pattern.split(text, [&](std::string_view piece, bool is_match) { result += is_match ? replacement : piece; });
  return result;
}

/// What comes before `part` of `text`: all of it if `part` is empty.
inline std::string_view before(std::string_view part, std::string_view text) {
  return part.empty() ? text : text.substr(0, part.data() - text.data());
}

/// What comes after `part` of `text`: all of it if `part` is empty.
inline std::string_view after(std::string_view part, std::string_view text) {
  return part.empty() ? text : text.substr(part.data() - text.data() + part.size());
}

}  // namespace kvpress::detail
