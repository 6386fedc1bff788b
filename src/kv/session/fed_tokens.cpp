#include "session/fed_tokens.hpp"

namespace kvpress::detail {
namespace {

std::vector<TokenId> read_token_list(const Field& list) {
  std::vector<TokenId> tokens;
  for (const Field& token : list.items())
    tokens.push_back(static_cast<TokenId>(token.integer(0, FedTokens::highest_token)));
  return tokens;
}

}  // namespace

FedTokens::FedTokens(bool keeps_spans) {
  if (keeps_spans) spans_.emplace();
}

FedTokens::FedTokens(const Field& saved) {
  if (!saved) return;
  add(read_token_list(saved["distinct"]), Phase::context, false);
  if (!saved["spans"]) return;
  spans_.emplace();
  for (const Field& span : saved["spans"].items()) {
    spans_->push_back(
        {read_token_list(span["tokens"]), span["protect"].flag_or(false), span["opening_tokens"].integer(0),
         span["chunk"].integer(0, std::numeric_limits<int64_t>::max() / 2), span["is_context"].flag_or(true)});
  }
}

OrderedJson FedTokens::json() const {
  OrderedJson saved{{"distinct", distinct()}};
  if (!spans_) return saved;
  saved["spans"] = OrderedJson::array();
  for (const Span& span : *spans_) {
    saved["spans"].push_back({{"protect", span.protect},
                              {"opening_tokens", span.opening_tokens},
                              {"chunk", span.chunk},
                              {"is_context", span.is_context},
                              {"tokens", span.tokens}});
  }
  return saved;
}

void FedTokens::add(std::span<const TokenId> tokens, Phase phase, bool is_protected) {
  for (const TokenId token : tokens) {
    if (token >= std::ssize(has_occurred_)) has_occurred_.resize(token + 1);
    has_occurred_[token] = true;
  }
  if (!spans_) return;
  const bool is_context = phase == Phase::context;
  if (next_ || spans_->back().protect != is_protected || spans_->back().is_context != is_context) {
    Span& span = spans_->emplace_back(std::exchange(next_, std::nullopt).value_or(Span{}));
    span.protect = is_protected;
    span.is_context = is_context;
  }
  spans_->back().tokens.insert(spans_->back().tokens.end(), tokens.begin(), tokens.end());
}

std::vector<TokenId> FedTokens::distinct() const {
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < std::ssize(has_occurred_); ++token) {
    if (has_occurred_[token]) tokens.push_back(token);
  }
  return tokens;
}

}  // namespace kvpress::detail
