#pragma once

#include <kvpress/core/token.hpp>
#include <kvpress/press/activations.hpp>
#include <optional>
#include <span>
#include <vector>

#include "core/json.hpp"

namespace kvpress::detail {

/// What the decoder has fed a session, which its cache cannot tell: the tokens that have occurred, for the repetition
/// penalty, and while they may have to be fed again, their order.
class FedTokens {
 public:
  static constexpr TokenId highest_token = 1 << 24;

  struct Span {
    std::vector<TokenId> tokens;
    bool protect;
    int64_t opening_tokens;
    int64_t chunk;
    bool is_context;  ///< And not a question or an answer

    /// In which it is fed again.
    Phase phase() const { return is_context ? Phase::context : Phase::question; }
  };

  explicit FedTokens(bool keeps_spans = false);
  /// From what json() gave. Without that, nothing is known.
  explicit FedTokens(const Field& saved);
  OrderedJson json() const;

  /// The next tokens start a span.
  void cut(int64_t opening_tokens = 0, int64_t chunk = 0) {
    next_ = {.opening_tokens = opening_tokens, .chunk = chunk};
  }
  void add(std::span<const TokenId> tokens, Phase phase, bool is_protected);
  void forget_spans() { spans_.reset(); }

  /// In rising order.
  std::vector<TokenId> distinct() const;
  const std::optional<std::vector<Span>>& spans() const { return spans_; }

 private:
  std::vector<bool> has_occurred_;  ///< By token
  std::optional<std::vector<Span>> spans_;
  std::optional<Span> next_ = Span{};
};

}  // namespace kvpress::detail
