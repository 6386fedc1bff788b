#pragma once

#include "text/jinja/context.hpp"

// Values as text, spelled as Python spells them.
namespace kvpress::jinja {

/// What `{{ value }}` prints.
std::string to_text(const Value& value);
/// As \xhh, \uhhhh or \Uhhhhhhhh.
std::string escape_code(char32_t code);
/// The value as markup, with its HTML escaped unless it is markup already.
Value escape_html(const Value& value);

/// transformers' `tojson`, which takes the options of json.dumps.
std::string to_json(Context& context, const Value& value, const Arguments& arguments);
/// `pattern % values`, without widths or precisions.
std::string format_percent(Context& context, std::string_view pattern, const Value::List& values);
/// `pattern.format(...)`, likewise.
std::string format_braces(Context& context, std::string_view pattern, const Arguments& arguments);

}  // namespace kvpress::jinja
