#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/context.hpp"

// What a template can do with values. Unknown names fail when they are reached, as a template may mention more than a
// plain chat uses.
namespace kvpress::jinja {

// operators.cpp
/// Any operator with two operands, except `and` and `or`.
Value apply_operator(Context& context, std::string_view symbol, const Value& left, const Value& right);
bool is_less(const Value& left, const Value& right);
/// `self.name`, which looks for a method before a key.
Value get_attribute(Context& context, const Value& self, const Value& name);
/// `self[key]`, which looks for a key before a method.
Value get_item(Context& context, const Value& self, const Value& key);
Value slice(Context& context, const Value& input, const Value& start, const Value& stop, const Value& step);

// methods.cpp
/// The method bound to `self`, if its type has one of this name in Python.
std::optional<Value> find_method(const Value& self, const std::string& name);
Value call_method(Context& context, std::string_view name, const Value& self, const Arguments& arguments = {});

// filters.cpp
Value apply_filter(Context& context, std::string_view name, const Value& input, const Arguments& arguments);
bool apply_test(Context& context, std::string_view name, const Value& input, const Arguments& arguments);

// functions.cpp
Variables global_functions();

}  // namespace kvpress::jinja
