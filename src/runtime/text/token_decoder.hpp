#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/json.hpp"

namespace kvpress::detail {

/// The "decoder" of a tokenizer.json, reduced to a rule for each token and one for the start of the text.
class TokenDecoder {
 public:
  explicit TokenDecoder(const Field& decoder);

  /// The bytes that `token` stands for.
  std::string decode(std::string token) const;
  bool strips_first_space() const { return strips_first_space_; }

 private:
  std::vector<std::pair<std::string, std::string>> replacements_;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
  bool strips_first_space_ = false;
};

}  // namespace kvpress::detail
