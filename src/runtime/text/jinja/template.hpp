#pragma once

#include "text/jinja/statements.hpp"

namespace kvpress::jinja {

/// The part of Jinja that chat templates use. A template reaches nothing but its variables and the clock.
class Template {
 public:
  explicit Template(std::string_view source);
  std::string render(Variables variables) const;

 private:
  Statement body_;
};

}  // namespace kvpress::jinja
