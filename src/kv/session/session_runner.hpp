#pragma once

#include <kvpress/press/runner.hpp>

#include "session/session_chat.hpp"

namespace kvpress::detail {

/// What Session::finish_context() hands to a press.
class SessionRunner final : public Runner {
 public:
  struct Hooks {
    const Session::Forward& forward;
    const Pause& pause;
  };

  /// For the tokens that have waited, and then `context`.
  SessionRunner(std::shared_ptr<Session::State> state, std::span<const TokenId> context, const Hooks& hooks,
                const PromptInfo& info);
  SessionRunner(const SessionRunner&) = delete;
  SessionRunner& operator=(const SessionRunner&) = delete;

  /// Runs the session's press.
  void press();

  std::span<const TokenId> tokens() const override { return tokens_; }
  TokenRange range() const override { return {first_position_, first_position_ + std::ssize(tokens_)}; }
  int64_t later_tokens() const override;
  const PromptInfo& prompt() const override { return prompt_; }
  ChatHistory* chat() override { return chat_ ? &*chat_ : nullptr; }
  std::span<Layer> layers() override { return layers_; }
  Entries entries(const Layer& layer, TokenRange positions) override;

  void pause() override;
  void hold(int64_t bytes) override;
  std::optional<int64_t> spare_bytes() const override;

  void probe(std::span<const TokenId> probe_tokens, const std::function<void(const Layer&)>& visit) override;
  void probe_each(std::span<const std::vector<TokenId>> probes, TokenRange shown, const QueryVisitor& visit) override;
  void extend(const Pass& pass) override;
  std::vector<at::Tensor> rehearse(const std::function<void()>& act) override;

  std::vector<Continuation> continue_each(std::span<const std::vector<TokenId>> prompts, int64_t most_tokens,
                                          std::optional<TokenId> stop) override;
  std::vector<at::Tensor> logits_with(std::span<const Replacement> replacements,
                                      std::span<const Continuation> known) override;
  void adopt(std::span<const Replacement> replacements) override;
  void report(const Choice& choice) override { state_->remarks.choices.push_back(choice); }

 private:
  void open_layers();
  void check_count(std::span<const Replacement> replacements) const;

  std::shared_ptr<Session::State> state_;
  std::vector<TokenId> tokens_;
  int64_t first_position_;
  const Session::Forward& forward_;
  const Pause& pause_;
  const PromptInfo& prompt_;
  std::optional<SessionChat> chat_;
  std::vector<Layer> layers_;
  std::vector<at::Tensor> rehearsed_;  ///< A mask for each layer, while a rehearsal is under way
};

}  // namespace kvpress::detail
