#include "server/secrets.hpp"

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <array>

namespace kvpress::server {

std::string sha256(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

bool is_same_secret(std::string_view given, std::string_view secret_sha256) {
  const std::string digest = sha256(given);
  return digest.size() == secret_sha256.size() &&
         CRYPTO_memcmp(digest.data(), secret_sha256.data(), digest.size()) == 0;
}

}  // namespace kvpress::server
