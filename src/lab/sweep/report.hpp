#pragma once

#include <functional>

#include "core/json.hpp"
#include "report/answers.hpp"
#include "report/chart.hpp"
#include "report/table.hpp"

namespace kvpress::detail {

/// The lines of an evaluation's results.jsonl, each with its settings; the uncompressed model's line; and the
/// settings that all share.
class Report {
 public:
  Report(std::vector<OrderedJson> results, OrderedJson uncompressed, OrderedJson settings);

  /// A result's press, budget and type, in a few words.
  static std::string title_of(const OrderedJson& result);

  std::string lines() const;
  std::string html(std::vector<AnsweredSample> samples) const;
  std::string quality_svg() const;
  std::string divergence_svg() const;
  /// The uncompressed model's row first, then each result's.
  ResultTable table() const { return table_of(figure_columns()); }
  /// The same rows, with what tells a change from noise.
  ResultTable change_table() const { return table_of(change_columns()); }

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

  std::vector<Column> figure_columns() const;
  std::vector<Column> change_columns() const;
  /// With the columns that name a result in front.
  ResultTable table_of(const std::vector<Column>& figures) const;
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
