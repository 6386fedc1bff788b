#pragma once

#include <string>
#include <string_view>

#include "text/regex.hpp"

namespace kvpress::detail {

/// A text as its words, numbers and signs, so that 18 is found in "18 kg" and "18.0", and not in 180, 18.5 or -18.
class Words {
 public:
  explicit Words(std::string_view text);

  /// Whether those of `phrase` are among them in a row. Its full stop need not be.
  bool hold(std::string_view phrase) const;

 private:
  std::string spaced_;  ///< Each in its one spelling, between spaces
};

bool is_number(std::string_view text);
/// Whether `text` is one match of `pattern`.
bool is_all(const Regex& pattern, std::string_view text);

}  // namespace kvpress::detail
