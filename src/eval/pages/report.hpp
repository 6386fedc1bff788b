#pragma once

#include "core/json.hpp"

namespace kvpress::detail {

/// The lines of an evaluation's results.jsonl, each with its settings; the uncompressed model's line; and the
/// settings that all share.
class Report {
 public:
  /// Adds `best_trade_off` to each result: whether no other is at least as small and as good, and better in one.
  Report(std::vector<OrderedJson> results, OrderedJson uncompressed, OrderedJson settings);

  std::string lines() const;
  std::string html() const;
  std::string quality_svg() const;
  std::vector<std::string> header() const;
  /// The cells under header(): the uncompressed model's first, then each result's.
  std::vector<std::vector<std::string>> table() const;

 private:
  std::vector<std::string> cells(const OrderedJson& result) const;
  std::string chart(const char* x_key, double x_unit, const char* x_label, const char* y_key, const char* y_label,
                    bool standalone) const;
  const char* quality() const { return uncompressed_.contains("perplexity") ? "perplexity" : "score"; }

  std::vector<OrderedJson> results_;
  OrderedJson uncompressed_;
  OrderedJson settings_;
};

}  // namespace kvpress::detail
