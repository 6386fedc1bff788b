#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvpress::server {

/// In hexadecimal.
std::string sha256(std::string_view text);

class Secrets {
 public:
  explicit Secrets(const std::vector<std::string>& secrets);

  /// Its time says nothing of where `given` differs from one, or of their lengths.
  bool contains(std::string_view given) const;

 private:
  std::vector<std::string> digests_;
};

}  // namespace kvpress::server
