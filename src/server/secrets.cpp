#include "server/secrets.hpp"

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>

namespace kvpress::server {

std::string sha256(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

Secrets::Secrets(const std::vector<std::string>& secrets) {
  for (const std::string& secret : secrets) digests_.push_back(sha256(secret));
}

bool Secrets::contains(std::string_view given) const {
  const std::string digest = sha256(given);
  const auto is_it = [&](const std::string& own) { return CRYPTO_memcmp(digest.data(), own.data(), own.size()) == 0; };
  return std::ranges::count_if(digests_, is_it) > 0;
}

}  // namespace kvpress::server
