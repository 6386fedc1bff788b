#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/choices.hpp"

namespace kvpress::detail {

/// How a response in free text is held against a record's references. Case and white space never matter.
struct Matching {
  enum class By {
    words,      ///< Whole words and numbers
    substring,  ///< RULER's measure
    choice      ///< The one that the response picks
  };
  By by = By::words;
  bool any = false;                   ///< The references are alternatives. Else the score is the share that is found.
  bool first_line = false;            ///< After worked examples, a model goes on to make up more.
  std::vector<AnswerChoice> choices;  ///< With the right ones marked

  std::string_view graded_part(std::string_view response) const;
  /// From 0 to 1. A blank reference is never found. Empty for a response that is undecided between choices.
  std::optional<double> score(std::span<const std::string> references, std::string_view response) const;
};

/// The references of a task in free text. Unlike as_texts(), it takes "[1, 2]" and "('a', 'b')" for lists.
std::vector<std::string> text_references(const Json& answer);
/// Like text_references(), but beside choices "[1, 2]" is the text of one.
std::vector<std::string> references_in(const Record& record, const Json& answer);
/// Throws for what holds no plain references: a dict, nested lists, or a list that is cut short.
void check_references(const Field& answer);

}  // namespace kvpress::detail
