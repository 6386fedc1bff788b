#pragma once

#include <array>
#include <kvpress/session/session.hpp>
#include <kvpress/text/tokenizer.hpp>

namespace kvpress::detail {

/// Which heads kept which tokens of a context.
class Inspection {
 public:
  Inspection(const Tokenizer& tokenizer, std::span<const TokenId> tokens, const Session& session);

  std::string summary() const;
  /// The text of each token.
  const std::vector<std::string>& pieces() const { return pieces_; }
  const KeptTokens& kept() const { return kept_; }
  /// Of the layer that has most.
  size_t most_heads() const { return std::ranges::max_element(kept_, {}, std::ranges::size)->size(); }
  double share_of_heads(size_t token) const;
  double share_of_tokens(const std::vector<int32_t>& head) const;

  /// Red, green and blue for a share: from white to an amber that black text stays readable on.
  static std::array<int, 3> colour(double share);
  void write_page(const std::filesystem::path& file) const;

 private:
  KeptTokens kept_;
  CacheStats stats_;
  std::string spec_;
  std::vector<int64_t> holders_;  ///< For each token, the heads that kept it
  std::vector<std::string> pieces_;
};

}  // namespace kvpress::detail
