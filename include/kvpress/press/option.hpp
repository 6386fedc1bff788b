#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kvpress {

class BasePress;
template <class Kind>
class Handle;
namespace detail {
class HandleBase;
}

/// The values that a numeric option accepts. It never accepts NaN.
struct Range {
  double lowest = -std::numeric_limits<double>::infinity();
  double highest = std::numeric_limits<double>::infinity();
  bool excludes_lowest = false;
  bool excludes_highest = false;

  static constexpr Range at_least(double lowest) { return {.lowest = lowest}; }
  static constexpr Range above(double lowest) { return {.lowest = lowest, .excludes_lowest = true}; }
  static constexpr Range fraction() { return {.lowest = 0, .highest = 1}; }
  static constexpr Range ratio() { return {.lowest = 0, .highest = 1, .excludes_highest = true}; }
};

/// A parameter of a press: it names a field for spec strings, validation and help.
struct Option {
  using Field = std::variant<bool*, int*, int64_t*, float*, double*, std::optional<int64_t>*, std::optional<double>*,
                             std::string*, std::vector<double>*, detail::HandleBase*, std::vector<Handle<BasePress>>*>;

  std::string_view name;
  Field field;
  std::string_view help;
  Range range;
};

}  // namespace kvpress
