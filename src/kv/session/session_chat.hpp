#pragma once

#include <kvpress/press/chat_history.hpp>

#include "session/state.hpp"

namespace kvpress::detail {

/// What Runner::chat() gives.
class SessionChat final : public ChatHistory {
 public:
  /// `tokens` are the runner's, of which the first `waiting` have waited.
  SessionChat(Session::State& state, int64_t waiting, std::vector<TokenId>& tokens)
      : state_(state), waiting_(waiting), tokens_(tokens) {}

  int64_t waiting_tokens() const override { return waiting_; }
  void let_wait(int64_t count) override;

  std::optional<int64_t> longest_chunk() const override;
  int64_t excess_bytes() const override;
  std::vector<Block> blocks() const override;
  void replace(TokenRange range, std::span<const Replacement> replacements) override;

 private:
  Session::State& state_;
  int64_t waiting_;
  std::vector<TokenId>& tokens_;
};

}  // namespace kvpress::detail
