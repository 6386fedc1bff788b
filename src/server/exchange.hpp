#pragma once

#include "server/completion.hpp"
#include "server/dispatcher.hpp"
#include "server/http.hpp"

namespace kvpress::server {

/// One request for completions, from the queue until its client has the reply or has left.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  /// `dispatcher` and `log` must outlive this.
  Exchange(Dispatcher& dispatcher, Completion completion, std::function<bool()> client_has_left,
           const detail::Notify& log);
  ~Exchange();

  /// Submits the choices, and waits for the whole reply or for the start of its stream. So a request that fails before
  /// its first token gets a status that says so.
  HttpReply reply(std::vector<GenerationRequest> choices);

 private:
  /// Waits for updates, and adds them. Throws if one is a failure, or if the client has left.
  void wait_for_news();
  std::optional<std::string> next_events();

  Dispatcher& dispatcher_;
  Dispatcher::Ticket ticket_;
  Completion completion_;
  std::function<bool()> client_has_left_;
  const detail::Notify& log_;
  detail::Stopwatch watch_;
  std::optional<double> first_news_seconds_;
  bool has_unsent_news_ = false;
  bool has_ended_stream_ = false;
};

}  // namespace kvpress::server
