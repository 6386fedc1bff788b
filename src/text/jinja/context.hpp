#pragma once

#include <functional>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "core/fail.hpp"
#include "text/jinja/value.hpp"

namespace kvpress::jinja {

/// The state of one rendering.
struct Context {
  std::vector<std::map<std::string, Value, std::less<>>> scopes;
  std::string output;
  int64_t work_left = 0;  ///< Roughly in bytes touched. It bounds the time and memory of a hostile template.
  int line = 1;

  void charge(int64_t work) {
    work_left -= work;
    if (work_left < 0) detail::fail("the template does far more work than its input explains");
  }

  Value find(std::string_view name) const {
    for (const auto& scope : std::views::reverse(scopes)) {
      if (const auto found = scope.find(name); found != scope.end()) return found->second;
    }
    return {};
  }
};

using Expression = std::function<Value(Context&)>;

}  // namespace kvpress::jinja
