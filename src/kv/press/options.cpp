#include "press/options.hpp"

#include <fmt/ranges.h>

#include <cmath>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

template <class... Lambdas>
struct Overloads : Lambdas... {
  using Lambdas::operator()...;
};
template <class... Lambdas>
Overloads(Lambdas...) -> Overloads<Lambdas...>;

template <class T>
concept Number = std::is_arithmetic_v<T> && !std::is_same_v<T, bool>;

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) result += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return result + '"';
}

std::string describe(const Range& range) {
  if (std::isinf(range.lowest) && std::isinf(range.highest)) return "a number";
  if (std::isinf(range.highest))
    return fmt::format("{} {}", range.excludes_lowest ? "above" : "at least", range.lowest);
  return fmt::format("in {}{}, {}{}", range.excludes_lowest ? '(' : '[', range.lowest, range.highest,
                     range.excludes_highest ? ')' : ']');
}

}  // namespace

std::vector<HandleBase*> handles_of(const Option& option) {
  std::vector<HandleBase*> handles;
  if (const auto* const one = std::get_if<HandleBase*>(&option.field)) handles.push_back(*one);
  if (const auto* const list = std::get_if<std::vector<AnyPress>*>(&option.field)) {
    for (AnyPress& handle : **list) handles.push_back(&handle);
  }
  return handles;
}

bool is_for_presses(const Option& option) {
  return std::holds_alternative<HandleBase*>(option.field) ||
         std::holds_alternative<std::vector<AnyPress>*>(option.field);
}

std::string format_value(const Option& option) {
  return std::visit(Overloads{[](std::string* text) { return text->empty() ? "" : quote(*text); },
                              [](std::vector<double>* list) {
                                return list->empty() ? "" : fmt::format("[{}]", fmt::join(*list, ", "));
                              },
                              [](HandleBase* handle) { return handle->spec(); },
                              [](std::vector<AnyPress>* list) {
                                std::vector<std::string> specs;
                                for (const AnyPress& handle : *list) specs.push_back(handle.spec());
                                return fmt::to_string(fmt::join(specs, ", "));
                              },
                              []<class T>(std::optional<T>* number) { return *number ? fmt::to_string(**number) : ""; },
                              [](auto* value) { return fmt::to_string(*value); }},
                    option.field);
}

void assign_value(std::string_view press, const Option& option, const SpecNode& value) {
  const auto require = [&](bool holds, std::string_view expected, const SpecNode& got) {
    if (!holds) fail("{}: {} must be {}, but got {}", press, option.name, expected, got.source.substr(0, 60));
  };
  const auto number = [&]<class T>(T* field, const SpecNode& node) {
    require(node.kind == SpecNode::number, "a number", node);
    if constexpr (std::is_integral_v<T>) {
      require(node.value == std::floor(node.value) && std::abs(node.value) <= std::numeric_limits<int32_t>::max(),
              "a whole number below 2^31", node);
    }
    *field = static_cast<T>(node.value);
  };
  std::visit(
      Overloads{[&](bool* flag) {
                  require(value.is_word("true") || value.is_word("false"), "true or false", value);
                  *flag = value.is_word("true");
                },
                [&](std::string* text) {
                  require(value.kind == SpecNode::string || value.is_bare_word(), "a quoted string", value);
                  *text = value.text;
                },
                [&](std::vector<double>* list) {
                  require(value.kind == SpecNode::list, "a list of numbers", value);
                  list->clear();
                  for (const SpecNode& item : value.items) number(&list->emplace_back(), item);
                },
                [&]<class T>(std::optional<T>* field) {
                  value.is_word("none") ? field->reset() : number(&field->emplace(), value);
                },
                [&]<Number T>(T* field) { number(field, value); }, [](HandleBase*) {}, [](std::vector<AnyPress>*) {}},
      option.field);
}

void check_range(std::string_view press, const Option& option) {
  const Range& range = option.range;
  const auto check = [&](auto number) {
    const auto value = static_cast<double>(number);
    if ((range.excludes_lowest ? value > range.lowest : value >= range.lowest) &&
        (range.excludes_highest ? value < range.highest : value <= range.highest)) {
      return;
    }
    fail("{}: {} must be {}, but got {}", press, option.name, describe(range), number);
  };
  std::visit(Overloads{[&](std::vector<double>* list) { std::ranges::for_each(*list, check); },
                       [&]<class T>(std::optional<T>* field) { *field ? check(**field) : void(); },
                       [&]<Number T>(T* field) { check(*field); }, [](bool*) {}, [](std::string*) {},
                       [](HandleBase*) {}, [](std::vector<AnyPress>*) {}},
             option.field);
}

}  // namespace kvpress::detail
