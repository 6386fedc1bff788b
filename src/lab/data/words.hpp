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
  /// A phrase that writes 3.10 needs those digits, as it may name a version.
  bool hold(std::string_view phrase) const;
  /// Whether they are those of `phrase` and no more, but for a full stop.
  bool are(std::string_view phrase) const;

 private:
  std::string spaced_;      ///< Each in its one spelling, between spaces
  std::string with_zeros_;  ///< The same, but 3.10 keeps its zero.
};

bool is_number(std::string_view text);
/// Whether `text` is one match of `pattern`.
bool is_all(const Regex& pattern, std::string_view text);

}  // namespace kvpress::detail
