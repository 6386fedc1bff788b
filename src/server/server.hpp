#pragma once

#include <kvpress/engine/engine.hpp>
#include <kvpress/pipeline/pipeline.hpp>

#include "core/notify.hpp"

// All that the program uses of this room.
namespace kvpress::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;                    ///< 0 for any that is free
  std::vector<std::string> api_keys;  ///< Without any, everyone may ask.
  /// If given, a request that names another model is refused.
  std::string served_model_name;

  AnyPress press;                    ///< For requests that name none
  std::vector<std::string> plugins;  ///< Those that `press` may have come from
  SessionOptions session;
  bool enable_thinking = false;  ///< For requests that do not say

  EngineOptions engine;
  int64_t max_queue = 128;  ///< The answers that may wait, beyond those of a batch

  /// Any thread may call it. It never gets a user's text.
  detail::Notify log;
  /// Any thread may call it, and often.
  std::function<bool()> should_stop;
  /// Called when there has been no request for a moment.
  std::function<void()> on_idle;
};

/// Answers OpenAI's API, with the model on the calling thread. Once it should stop, it finishes the requests that it
/// has taken, saves its prefixes and returns.
void serve(const Pipeline& pipeline, const ServerOptions& options);

}  // namespace kvpress::server
