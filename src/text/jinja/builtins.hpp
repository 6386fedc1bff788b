#pragma once

#include <string_view>

#include "text/jinja/context.hpp"

namespace kvpress::jinja {

struct Arguments {
  Value::List positional;
  Value::Map named;

  Value get(size_t index, std::string_view name = "") const;
};

// Unknown names fail when they are reached, as a template may mention more than a plain chat uses.
Value apply_filter(Context& context, std::string_view name, const Value& input, const Arguments& arguments);
bool apply_test(Context& context, std::string_view name, const Value& input, const Value& argument);
Value call_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments);
Value call_function(Context& context, std::string_view name, const Arguments& arguments);
Value apply_operator(Context& context, std::string_view symbol, const Value& left, const Value& right);
Value slice(Context& context, const Value& input, const Value& start, const Value& stop, const Value& step);

}  // namespace kvpress::jinja
