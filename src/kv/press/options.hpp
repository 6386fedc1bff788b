#pragma once

#include <kvpress/press/base_press.hpp>

#include "press/spec.hpp"

namespace kvpress::detail {

/// The handles that an option holds: none, unless it is for inner presses.
std::vector<HandleBase*> handles_of(const Option& option);
bool is_for_presses(const Option& option);

/// As in a spec; empty if the option is not set.
std::string format_value(const Option& option);
/// For an option that is not for presses. Errors name `press`.
void assign_value(std::string_view press, const Option& option, const SpecNode& value);
void check_range(std::string_view press, const Option& option);

}  // namespace kvpress::detail
