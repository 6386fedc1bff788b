#pragma once

#include <string>
#include <string_view>

namespace kvpress::server {

/// In hexadecimal.
std::string sha256(std::string_view text);

/// Its time says nothing of where the two differ, or of the secret's length.
bool is_same_secret(std::string_view given, std::string_view secret_sha256);

}  // namespace kvpress::server
