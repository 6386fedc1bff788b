#include "server/metrics.hpp"

#include <prometheus/gauge.h>
#include <prometheus/text_serializer.h>

namespace kvpress::server {
namespace {

prometheus::Counter& add_counter(prometheus::Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name("kvpress_" + name + "_total").Help(help).Register(registry).Add({});
}

prometheus::Histogram& add_latency(prometheus::Registry& registry, const std::string& name, const std::string& help) {
  const prometheus::Histogram::BucketBoundaries seconds{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                                        1,     2.5,  5,     10,   25,  60,   300};
  return prometheus::BuildHistogram()
      .Name("kvpress_" + name + "_seconds")
      .Help(help)
      .Register(registry)
      .Add({}, seconds);
}

}  // namespace

Metrics::Metrics(const EngineOptions& options)
    : options_(options),
      replies_(prometheus::BuildCounter()
                   .Name("kvpress_http_requests_total")
                   .Help("By route and status")
                   .Register(registry_)),
      prompt_tokens_(add_counter(registry_, "prompt_tokens", "Of answers that were finished")),
      cached_tokens_(add_counter(registry_, "cached_tokens", "The prompt tokens that needed no prefill")),
      generated_tokens_(add_counter(registry_, "generated_tokens", "Of all answers")),
      hits_(add_counter(registry_, "prefix_hits", "Finished answers that began from a stored prefix")),
      misses_(add_counter(registry_, "prefix_misses", "Finished answers that did not")),
      cancels_(add_counter(registry_, "cancelled", "Answers that no client waited for any more")),
      turns_ahead_(
          add_counter(registry_, "turns_ahead", "Chats that an idle server has compressed for their next turn")),
      first_token_seconds_(add_latency(registry_, "time_to_first_token", "With the time in the queue")),
      next_token_seconds_(add_latency(registry_, "time_between_tokens", "Within an answer")),
      answer_seconds_(add_latency(registry_, "request_duration", "From the queue to an answer's end")) {}

void Metrics::note_reply(const std::string& route, int status) {
  replies_.Add({{"route", route}, {"status", std::to_string(status)}}).Increment();
}

void Metrics::note_token(bool is_first, double seconds_waited) {
  generated_tokens_.Increment();
  (is_first ? first_token_seconds_ : next_token_seconds_).Observe(seconds_waited);
}

void Metrics::note_answer(int64_t prompt_tokens, const Answer& answer, double seconds) {
  if (answer.cancelled) return cancels_.Increment();
  prompt_tokens_.Increment(static_cast<double>(prompt_tokens));
  cached_tokens_.Increment(static_cast<double>(answer.cached_tokens));
  (answer.cached_tokens > 0 ? hits_ : misses_).Increment();
  answer_seconds_.Observe(seconds);
}

std::string Metrics::text(const EngineStats& stats) const {
  prometheus::Registry now;
  const auto gauge = [&](const std::string& name, int64_t value, const std::string& help) {
    prometheus::BuildGauge().Name("kvpress_" + name).Help(help).Register(now).Add({}).Set(static_cast<double>(value));
  };
  gauge("requests_waiting", stats.waiting, "Answers in the queue");
  gauge("requests_running", stats.running, "Answers that have their memory");
  gauge("cache_bytes", stats.cache_bytes, "Of running answers and stored prefixes, with what they share counted once");
  gauge("cache_limit_bytes", options_.cache_limit, "What kvpress_cache_bytes never passes");
  gauge("cache_reserved_bytes", stats.reserved_bytes, "For the peaks of running answers");
  gauge("prefix_bytes", stats.prefix_bytes, "Of the prefixes in memory");
  gauge("prefix_disk_bytes", stats.prefix_folder_bytes, "Of the prefixes on disk");
  add_counter(now, "prefix_disk_hits", "Prefixes read from disk")
      .Increment(static_cast<double>(stats.prefix_folder_loads));
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(now.Collect()) + serializer.Serialize(registry_.Collect());
}

}  // namespace kvpress::server
