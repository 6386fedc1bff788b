#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvpress::detail::math {

struct Token {
  enum class Kind {
    number,  ///< Digits, perhaps with a point
    letter,  ///< A variable, or e, i, pi or infty
    word,    ///< Prose or a unit, in lower case
    symbol,  ///< An operator, a bracket or a command without its backslash
  };

  Kind kind;
  std::string text;
};

/// Cuts LaTeX, Unicode or plain mathematics into tokens. What only affects the looks is dropped, and what can be
/// spelled in several ways gets one spelling. `text` must be valid UTF-8.
std::vector<Token> tokenize(std::string_view text);

/// One name for all spellings of a common unit, such as "ft" for "feet". Empty for any other word.
std::string_view standard_unit(std::string_view word);

}  // namespace kvpress::detail::math
