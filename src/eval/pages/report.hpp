#pragma once

#include <functional>

#include "core/json.hpp"
#include "eval/pages/chart.hpp"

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
  std::string divergence_svg() const;
  std::vector<std::string> header() const;
  /// An 'l' or an 'r' for each column.
  std::string alignments() const;
  /// The cells under header(): the uncompressed model's first, then each result's.
  std::vector<std::vector<std::string>> table() const;

 private:
  struct Column {
    std::string title;
    char alignment;
    std::function<std::string(const OrderedJson& result)> cell;
  };
  /// A figure of each result, as an axis shows it.
  struct Measure {
    const char* key;
    const char* label;
    double unit = 1;
  };

  std::vector<Column> columns() const;
  std::vector<std::string> cells(const OrderedJson& result) const;
  Chart chart(const Measure& x, const Measure& y) const;
  Chart quality_chart() const;
  Chart divergence_chart() const;
  bool has_answers() const { return uncompressed_.contains("same_answer"); }
  const char* quality() const { return uncompressed_.contains("perplexity") ? "perplexity" : "score"; }

  std::vector<OrderedJson> results_;
  OrderedJson uncompressed_;
  OrderedJson settings_;
};

}  // namespace kvpress::detail
