#pragma once

#include "text/jinja/context.hpp"

namespace kvpress::jinja {

enum class Flow { next, leave_loop, next_round };
using Statement = std::function<Flow(Context&)>;

/// The part of Jinja that chat templates use. A template reaches nothing but its variables and the clock.
class Template {
 public:
  explicit Template(std::string_view source);
  std::string render(const Value::Map& variables) const;

 private:
  Statement body_;
};

}  // namespace kvpress::jinja
