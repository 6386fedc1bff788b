#pragma once

#include "server/prompts.hpp"
#include "server/request_fields.hpp"
#include "server/request_press.hpp"
#include "server/server.hpp"

namespace kvpress::server {

/// All that one request for completions asks for. Each prompt has `fields.answers` choices, one after another.
struct Order {
  Endpoint endpoint;
  AnswerFields fields;
  AnyPress press;
  std::vector<Prompt> prompts;
  detail::Chat chat;  ///< What the prompt was made of, if it is one
  std::string prefix_salt;
  bool enable_thinking = false;
  bool allows_parallel_calls = true;

  int64_t choices() const { return std::ssize(prompts) * fields.answers; }
  const Prompt& prompt_of(int64_t choice) const { return prompts[choice / fields.answers]; }
};

/// Turns requests into an engine's. Any thread may call it.
class OrderReader {
 public:
  /// Both must outlive this. Throws if the server's own press, cache type or template cannot serve.
  OrderReader(const Pipeline& pipeline, const ServerOptions& options);

  /// `body` is the text that `request` was parsed from, and `key` the client's, if it gave one.
  Order read(const Field& request, std::string_view body, std::string_view key, Endpoint endpoint) const;
  GenerationRequest request_for(const Order& order, int64_t choice) const;
  /// A request that only feeds the spans with which a chat will start once `reply` and another message have joined it.
  /// None if those are not worth the work, or cannot be told.
  std::optional<GenerationRequest> request_ahead(const Order& order, const Message& reply) const;

  const PromptReader& prompts() const { return prompts_; }
  bool enables_thinking(const Field& request) const;

 private:
  Session session_for(const Order& order) const;
  std::string prefix_salt(const Field& request, std::string_view key) const;

  const Pipeline& pipeline_;
  const ServerOptions& options_;
  PromptReader prompts_;
  RequestPresses presses_;
  SamplingDefaults sampling_;
  std::array<PromptInfo, 2> prompt_infos_;  ///< Without thinking, and with it
  std::string press_files_;                 ///< Digests of what the server's own press is made from
};

}  // namespace kvpress::server
