#pragma once

#include <optional>

#include "core/json.hpp"

namespace kvpress::detail {

/// The list or dict that a cell's text spells, as JSON, Python or numpy print them: `["a"]`, `['a', "O'Neil"]`,
/// `['a' 'b']`, `('a',)`, `array([1., 2.])` or `{'A': 'x'}`. Nothing for any other text.
std::optional<Json> parse_literal(std::string_view text);

}  // namespace kvpress::detail
