#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace kvpress::detail {

/// A Unicode pattern with the meaning that the `tokenizers` package gives it.
class Regex {
 public:
  explicit Regex(std::string_view pattern);
  static Regex literal(std::string_view text);

  /// Cuts valid UTF-8 into non-empty pieces: the matches and the text between them.
  void split(std::string_view text, const std::function<void(std::string_view piece, bool is_match)>& take) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace kvpress::detail
