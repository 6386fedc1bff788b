#include "session/fed_tokens.hpp"

namespace kvpress::detail {
namespace {

std::vector<TokenId> read_token_list(const Field& list) {
  constexpr int64_t highest_token = 1 << 24;
  std::vector<TokenId> tokens;
  for (const Field& token : list.items()) tokens.push_back(static_cast<TokenId>(token.integer(0, highest_token)));
  return tokens;
}

}  // namespace

FedTokens::FedTokens(bool keeps_spans) {
  if (keeps_spans) spans_.emplace();
}

FedTokens::FedTokens(const Field& saved) {
  if (!saved) return;
  add(read_token_list(saved["distinct"]), false);
  if (!saved["spans"]) return;
  spans_.emplace();
  for (const Field& span : saved["spans"].items()) {
    spans_->push_back(
        {read_token_list(span["tokens"]), span["protect"].flag_or(false), span["opening_tokens"].integer(0)});
  }
}

OrderedJson FedTokens::json() const {
  OrderedJson saved{{"distinct", distinct()}};
  if (!spans_) return saved;
  saved["spans"] = OrderedJson::array();
  for (const auto& [tokens, protect, opening_tokens] : *spans_)
    saved["spans"].push_back({{"protect", protect}, {"opening_tokens", opening_tokens}, {"tokens", tokens}});
  return saved;
}

void FedTokens::add(std::span<const TokenId> tokens, bool is_protected) {
  for (const TokenId token : tokens) {
    if (token >= std::ssize(has_occurred_)) has_occurred_.resize(token + 1);
    has_occurred_[token] = true;
  }
  if (!spans_) return;
  if (next_opening_ || spans_->back().protect != is_protected)
    spans_->push_back({.protect = is_protected, .opening_tokens = next_opening_.value_or(0)});
  next_opening_.reset();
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
