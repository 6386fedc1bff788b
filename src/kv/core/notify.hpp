#pragma once

#include <functional>
#include <string>

namespace kvpress::detail {

/// Takes one line for the user. The library prints nothing itself.
using Notify = std::function<void(const std::string& message)>;

}  // namespace kvpress::detail
