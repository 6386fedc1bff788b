#include <algorithm>
#include <cmath>

#include "text/jinja/builtins.hpp"
#include "text/jinja/format.hpp"
#include "text/jinja/strings.hpp"

namespace kvpress::jinja {
namespace {

using detail::fail;
using Flavor = Value::Flavor;
using List = Value::List;

/// Up to here a double holds every whole number, so results that stay below it are exact.
constexpr double max_integer = 0x1p53;

double real_arithmetic(std::string_view symbol, double a, double b) {
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "**") return std::pow(a, b);
  if (b == 0) fail("division by zero");
  if (symbol == "/") return a / b;
  // Python's remainder has the divisor's sign.
  const double truncated = std::fmod(a, b);
  const bool wraps = truncated != 0 && (truncated < 0) != (b < 0);
  if (symbol == "%") return wraps ? truncated + b : std::copysign(truncated, b);
  return std::copysign(std::round((a - truncated) / b) - (wraps ? 1 : 0), a / b);
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double result = real_arithmetic(symbol, left.real(), right.real());
  if (!std::isfinite(result)) fail("a number is too large, or not real");
  if (left.is_real() || right.is_real() || symbol == "/" || (symbol == "**" && right.integer() < 0)) return result;
  if (std::max({std::abs(left.real()), std::abs(right.real()), std::abs(result)}) >= max_integer) {
    fail("a number is too large");
  }
  return static_cast<int64_t>(result);
}

Value concatenate(Context& context, const Value& left, const Value& right) {
  if (left.is_text()) {
    if (!right.is_text()) right.refuse("a string");
    if (left.flavor() == Flavor::plain && right.flavor() == Flavor::plain) return left.text() + right.text();
    return {escape_html(left).text() + escape_html(right).text(), Flavor::markup};
  }
  List both = left.list();
  both.insert(both.end(), right.list().begin(), right.list().end());
  context.charge(item_cost * std::ssize(both));
  return {std::move(both), left.flavor()};
}

Value repeat(Context& context, const Value& part, int64_t count) {
  std::string text;
  List items;
  for (int64_t i = 0; i < count; ++i) {
    context.charge(item_cost * (part.is_text() ? 1 : 1 + part.length()) + part.weight());
    if (part.is_text()) {
      text += part.text();
    } else {
      items.insert(items.end(), part.list().begin(), part.list().end());
    }
  }
  return part.is_text() ? Value(std::move(text), part.flavor()) : Value(std::move(items), part.flavor());
}

bool contains(Context& context, const Value& whole, const Value& part) {
  context.charge(part.weight());
  if (whole.is_map()) return whole.find(part) != nullptr;
  context.charge(whole.weight());
  if (whole.is_text()) return find_text(whole.text(), part.text()) != std::string::npos;
  return std::ranges::any_of(whole.items(), [&](const Value& item) { return item == part; });
}

/// A slice of `size` items: the first index, the step, and how many there are.
struct Steps {
  int64_t first;
  int64_t stride;
  int64_t count;
};

Steps slice_steps(int64_t size, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is_given() ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
  if (stride == 0) fail("a slice's step cannot be 0");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& index, bool at_low_end) {
    if (!index.is_given()) return at_low_end ? lowest : lowest + size;
    return std::clamp(index.integer() < 0 ? index.integer() + size : index.integer(), lowest, lowest + size);
  };
  const int64_t first = bound(start, stride > 0);
  const int64_t distance = (bound(stop, stride < 0) - first) * (stride > 0 ? 1 : -1);
  return {first, stride, distance > 0 ? (distance - 1) / std::abs(stride) + 1 : 0};
}

void check_lookup(Context& context, const Value& self, const Value& key) {
  context.charge(key.weight());
  if (!self.is_defined()) fail("cannot look up {:?} in an undefined value", key.is_text() ? key.text() : "an item");
}

}  // namespace

bool is_less(const Value& left, const Value& right) {
  if (left.is_text()) return left.text() < right.text();
  if (!left.is_list()) return left.real() < right.real();
  const auto [mine, theirs] =
      std::mismatch(left.list().begin(), left.list().end(), right.list().begin(), right.list().end());
  return theirs != right.list().end() && (mine == left.list().end() || is_less(*mine, *theirs));
}

Value apply_operator(Context& context, std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") {
    context.charge(std::min(left.weight(), right.weight()));
    return (left == right) == (symbol == "==");
  }
  if (symbol == "in" || symbol == "not in") return contains(context, right, left) == (symbol == "in");
  context.charge(left.weight() + right.weight());
  if (symbol == "~") return to_text(left) + to_text(right);
  if (symbol[0] == '<' || symbol[0] == '>') {
    return (symbol[0] == '<' ? is_less(left, right) : is_less(right, left)) || (symbol.ends_with('=') && left == right);
  }
  const auto has_items = [](const Value& value) { return value.is_text() || value.is_list(); };
  if (symbol == "+" && has_items(left)) return concatenate(context, left, right);
  if (symbol == "*" && has_items(left)) return repeat(context, left, right.integer());
  if (symbol == "*" && has_items(right)) return repeat(context, right, left.integer());
  if (symbol == "%" && left.is_text() && left.flavor() == Flavor::plain) {
    return format_percent(context, left.text(), right.flavor() == Flavor::tuple ? right.list() : List{right});
  }
  return arithmetic(symbol, left, right);
}

Value get_attribute(Context& context, const Value& self, const Value& name) {
  check_lookup(context, self, name);
  if (self.is_object()) return self.object().attribute(context, name.text());
  if (std::optional<Value> method = find_method(self, name.text())) return *method;
  const Value* const entry = self.is_map() ? self.find(name) : nullptr;
  return entry != nullptr ? *entry : Value();
}

Value get_item(Context& context, const Value& self, const Value& key) {
  check_lookup(context, self, key);
  if (const Value* const entry = self.is_map() ? self.find(key) : nullptr) return *entry;
  if (key.is_text()) return get_attribute(context, self, key);
  if (!key.is_integer() || !(self.is_list() || self.is_text())) return {};
  context.charge(self.is_text() ? self.weight() : 0);
  const int64_t size = self.length();
  const int64_t index = key.integer() < 0 ? key.integer() + size : key.integer();
  if (index < 0 || index >= size) return {};
  return self.is_list() ? self.list()[index] : slice(context, self, index, index + 1, {});
}

Value slice(Context& context, const Value& input, const Value& start, const Value& stop, const Value& step) {
  if (input.is_text()) {
    context.charge(8 * input.weight());
    const std::vector<size_t> offsets = character_offsets(input.text());
    const Steps steps = slice_steps(std::ssize(offsets) - 1, start, stop, step);
    std::string part;
    for (int64_t i = 0; i < steps.count; ++i) {
      const int64_t index = steps.first + i * steps.stride;
      part.append(input.text(), offsets[index], offsets[index + 1] - offsets[index]);
    }
    return {std::move(part), input.flavor()};
  }
  const Steps steps = slice_steps(std::ssize(input.list()), start, stop, step);
  context.charge(item_cost * steps.count);
  List part;
  for (int64_t i = 0; i < steps.count; ++i) part.push_back(input.list()[steps.first + i * steps.stride]);
  return {std::move(part), input.flavor()};
}

}  // namespace kvpress::jinja
