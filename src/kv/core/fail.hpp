#pragma once

#include <fmt/format.h>

#include <kvpress/core/error.hpp>
#include <utility>

namespace kvpress::detail {

template <class Exception = InputError, class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  throw Exception(fmt::format(message, std::forward<Arguments>(arguments)...));
}

}  // namespace kvpress::detail
