#pragma once

#include <kvpress/press/runner.hpp>

#include "session/state.hpp"

namespace kvpress::detail {

/// What Session::finish_context() hands to a press.
class SessionRunner final : public Runner {
 public:
  SessionRunner(std::shared_ptr<Session::State> state, std::span<const TokenId> context,
                const Session::Forward& forward, const PromptInfo& info);

  std::span<const TokenId> tokens() const override { return tokens_; }
  const PromptInfo& prompt() const override { return prompt_; }
  std::span<Layer> layers() override { return layers_; }

  void probe(std::span<const TokenId> probe_tokens, const std::function<void(const Layer&)>& visit) override;
  void probe_each(std::span<const std::vector<TokenId>> probes, const QueryVisitor& visit) override;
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
  std::span<const TokenId> tokens_;
  const Session::Forward& forward_;
  const PromptInfo& prompt_;
  std::vector<Layer> layers_;
  std::vector<at::Tensor> rehearsed_;  ///< A mask for each layer, while a rehearsal is under way
};

}  // namespace kvpress::detail
