#pragma once

#include "text/jinja/context.hpp"
#include "text/jinja/lexer.hpp"

namespace kvpress::jinja {

/// Reads one expression.
Expression parse_expression(Tokens& tokens);

/// Reads one expression, or a tuple without parentheses. Without `conditional` it stops before an `if`, as a loop's
/// sequence must.
Expression parse_tuple(Tokens& tokens, bool conditional = true);

/// Reads filters such as `trim | upper`, and applies them to the variable `input`.
Expression parse_filters(Tokens& tokens, const std::string& input);

}  // namespace kvpress::jinja
