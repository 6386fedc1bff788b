#include "eval/pages/report.hpp"

#include <fmt/format.h>

#include "eval/pages/chart.hpp"
#include "eval/pages/html.hpp"
#include "text/display.hpp"

namespace kvpress::detail {
namespace {

double figure_in(const OrderedJson& result, const std::string& key) { return result.at(key).get<double>(); }

/// A higher score is better, and of equal scores the lower divergence.
std::pair<double, double> merit(const OrderedJson& result) {
  return {figure_in(result, "score"), -figure_in(result, "kl")};
}

std::string budget_of(const OrderedJson& result) {
  if (!result.at("budget").is_null()) return result.at("budget").dump() + " kept";
  return result.at("compression_ratio").is_null() ? "-" : result.at("compression_ratio").dump();
}

std::string table_line(const std::vector<std::string>& cells, std::string_view tag, bool is_best = false) {
  std::string line = is_best ? R"(<tr class="best">)" : "<tr>";
  for (const std::string& cell : cells) line += fmt::format("<{0}>{1}</{0}>", tag, escape_html(cell));
  return line + "</tr>\n";
}

}  // namespace

Report::Report(std::vector<OrderedJson> results, OrderedJson uncompressed, OrderedJson settings)
    : results_(std::move(results)), uncompressed_(std::move(uncompressed)), settings_(std::move(settings)) {
  for (OrderedJson& result : results_) {
    const bool is_best = std::ranges::none_of(results_, [&](const OrderedJson& other) {
      const double extra_bytes = figure_in(other, "cache_bytes") - figure_in(result, "cache_bytes");
      return (extra_bytes <= 0 && merit(other) > merit(result)) || (extra_bytes < 0 && merit(other) >= merit(result));
    });
    result["best_trade_off"] = is_best;
  }
}

std::string Report::lines() const {
  std::string text;
  for (OrderedJson result : results_) {
    // Last, as they are the longest.
    OrderedJson settings = std::move(result.at("settings"));
    result.erase("settings");
    result["settings"] = std::move(settings);
    text += dump(result) + "\n";
  }
  return text;
}

std::vector<std::string> Report::header() const {
  return {"press", "ratio", quality(), "95% interval", "KL", "cache", "decode tok/s", "best"};
}

std::vector<std::string> Report::cells(const OrderedJson& result) const {
  const std::string key = quality();
  return {result.at("press").get<std::string>(),
          budget_of(result),
          fmt::format("{:.2f}", figure_in(result, key)),
          fmt::format("{:.2f} to {:.2f}", figure_in(result, key + "_low"), figure_in(result, key + "_high")),
          fmt::format("{:.4f}", figure_in(result, "kl")),
          format_bytes(result.at("cache_bytes").get<int64_t>()),
          fmt::format("{:.1f}", figure_in(result, "decode_tok_s")),
          result.value("best_trade_off", false) ? "*" : ""};
}

std::vector<std::vector<std::string>> Report::table() const {
  std::vector<std::vector<std::string>> table{cells(uncompressed_)};
  for (const OrderedJson& result : results_) table.push_back(cells(result));
  return table;
}

std::string Report::chart(const char* x_key, double x_unit, const char* x_label, const char* y_key, const char* y_label,
                          bool standalone) const {
  Chart chart{x_label, y_label, {}, figure_in(uncompressed_, y_key)};
  for (const OrderedJson& result : results_) {
    const auto press = result.at("press").get<std::string>();
    auto series = std::ranges::find(chart.series, press, &Chart::Series::name);
    if (series == chart.series.end()) series = chart.series.insert(series, {press, {}});
    series->points.push_back({figure_in(result, x_key) / x_unit, figure_in(result, y_key),
                              std::string_view(y_key) == quality() && result.at("best_trade_off").get<bool>(),
                              fmt::format("{} at {}: {:.4g}", press, budget_of(result), figure_in(result, y_key))});
  }
  return chart.svg(standalone);
}

std::string Report::quality_svg() const {
  return chart("cache_bytes", 0x1p20, "cache (MiB)", quality(), quality(), true);
}

std::string Report::html() const {
  std::string body =
      "<h2>Quality against memory</h2>\n<p>A ringed point is a best trade-off: no other is as small and better. "
      "Equal scores go by KL divergence.</p>\n";
  body += chart("cache_bytes", 0x1p20, "cache (MiB)", quality(), quality(), false);
  body +=
      "<h2>Divergence against memory</h2>\n<p>From the uncompressed model, over the tokens of its answer. Lower is "
      "better.</p>\n";
  body += chart("cache_bytes", 0x1p20, "cache (MiB)", "kl", "KL divergence (nats a token)", false);
  body += "<h2>Speed against ratio</h2>\n";
  body += chart("measured_ratio", 1, "share of entries evicted", "decode_tok_s", "decoded tokens a second", false);
  body += "<h2>Results</h2>\n<div class=\"scroll\"><table>\n" + table_line(header(), "th") +
          table_line(cells(uncompressed_), "td");
  for (const OrderedJson& result : results_)
    body += table_line(cells(result), "td", result.at("best_trade_off").get<bool>());
  body += "</table></div>\n<h2>Settings</h2>\n<table class=\"settings\">\n";
  for (const auto& [key, value] : settings_.items())
    body += table_line({key, value.is_string() ? value.get<std::string>() : dump(value)}, "td");
  return html_page("What compression costs " + settings_.at("model").get<std::string>(), body + "</table>\n");
}

}  // namespace kvpress::detail
