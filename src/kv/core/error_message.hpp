#pragma once

#include <exception>
#include <string>
#include <string_view>

namespace kvpress::detail {

/// One line, for an exception of any type.
inline std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& exception) {
    const std::string_view message = exception.what();
    return std::string(message.substr(0, message.find('\n')));  // LibTorch appends a backtrace.
  } catch (...) {
    return "an exception of an unknown type";
  }
}

}  // namespace kvpress::detail
