#pragma once

#include "text/jinja/context.hpp"
#include "text/jinja/lexer.hpp"

namespace kvpress::jinja {

/// Reads one expression. Without `conditional` it stops before an `if`, as a loop's sequence must.
Expression parse_expression(Tokens& tokens, bool conditional = true);

}  // namespace kvpress::jinja
