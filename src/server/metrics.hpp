#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <kvpress/engine/engine.hpp>

namespace kvpress::server {

/// What Prometheus is told. Any thread may call it.
class Metrics {
 public:
  explicit Metrics(const EngineOptions& options);

  /// `route` must be one of a fixed few.
  void note_reply(const std::string& route, int status);
  void note_token(bool is_first, double seconds_waited);
  void note_answer(int64_t prompt_tokens, const Answer& answer, double seconds);
  void note_turn_ahead() { turns_ahead_.Increment(); }

  /// In Prometheus's text format.
  std::string text(const EngineStats& stats) const;

 private:
  const EngineOptions options_;
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& replies_;
  prometheus::Counter& prompt_tokens_;
  prometheus::Counter& cached_tokens_;
  prometheus::Counter& generated_tokens_;
  prometheus::Counter& hits_;
  prometheus::Counter& misses_;
  prometheus::Counter& cancels_;
  prometheus::Counter& turns_ahead_;
  prometheus::Histogram& first_token_seconds_;
  prometheus::Histogram& next_token_seconds_;
  prometheus::Histogram& answer_seconds_;
};

}  // namespace kvpress::server
