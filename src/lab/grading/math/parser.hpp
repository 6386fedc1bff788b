#pragma once

#include <span>

#include "grading/math/number.hpp"
#include "grading/math/tokens.hpp"

namespace kvpress::detail::math {

/// A mathematical answer, evaluated.
struct Value {
  enum class Kind {
    number,
    list,      ///< Items without brackets, such as the roots of an equation
    set,       ///< In braces, or a union
    tuple,     ///< Items in order: a point, an interval, a ratio, a matrix or one of its rows
    relation,  ///< Two sides, or three of an inequality
  };

  Kind kind = Kind::number;
  Number number;
  std::vector<Value> items;
  /// A tuple's two brackets, or ":" for a ratio. For a relation, "=" or one sign for each step: "<", "[" for "at most".
  std::string form;
  /// A standard_unit(), "%", "degree", or "_6" for a number in base 6.
  std::string unit;
  /// Set if it only names something, as x, f(x) and (x, y) do.
  std::string name;
};

/// Empty if the tokens are no mathematics that we know, or are nested more than 64 deep.
std::optional<Value> parse(std::span<const Token> tokens);

}  // namespace kvpress::detail::math
