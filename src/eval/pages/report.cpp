#include "eval/pages/report.hpp"

#include <fmt/format.h>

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

bool has_budget(const OrderedJson& result) { return budget_of(result) != "-"; }
bool has_own_type(const OrderedJson& result) { return result.at("cache_dtype") != "auto"; }

std::string type_of(const OrderedJson& result) {
  if (!has_own_type(result)) return "-";
  return result.at("cache_dtype").get<std::string>() + (result.value("earlier_quantizer", false) ? " (old)" : "");
}

std::string with_type(const std::string& press, const OrderedJson& result) {
  return has_own_type(result) ? fmt::format("{}, {}", press, type_of(result)) : press;
}

/// The sizes of `auto` make one curve, and so do its losses, as the ratios of another press do.
std::string series_of(const OrderedJson& result) {
  const auto spec = result.at("spec").get<std::string>();
  const bool is_sized_auto = spec.starts_with("auto(") && spec.find('=') != std::string::npos;
  return with_type(is_sized_auto ? spec.substr(0, spec.find('=')) + ")" : result.at("press").get<std::string>(),
                   result);
}

constexpr const char* shrink_label = "times smaller than the full cache";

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

std::vector<Report::Column> Report::columns() const {
  const auto figure = [](const char* key, int decimals, const char* unit = "") {
    return [=](const OrderedJson& result) { return fmt::format("{:.{}f}{}", figure_in(result, key), decimals, unit); };
  };
  const auto name = [](const OrderedJson& result) { return result.at("press").get<std::string>(); };
  const auto interval = [key = std::string(quality())](const OrderedJson& result) {
    return fmt::format("{:.2f}-{:.2f}", figure_in(result, key + "_low"), figure_in(result, key + "_high"));
  };
  const auto bytes = [](const OrderedJson& result) { return format_bytes(result.at("cache_bytes").get<int64_t>()); };
  const auto star = [](const OrderedJson& result) { return result.value("best_trade_off", false) ? "*" : ""; };

  std::vector<Column> columns{{"press", 'l', name}};
  const auto add = [&](std::initializer_list<Column> more) { columns.insert(columns.end(), more); };
  if (std::ranges::any_of(results_, has_budget)) add({{"ratio", 'r', budget_of}});
  if (std::ranges::any_of(results_, has_own_type)) add({{"type", 'l', type_of}});
  add({{quality(), 'r', figure(quality(), 2)}, {"95% CI", 'r', interval}});
  if (has_answers())
    add({{"EM", 'r', figure("exact_match", 2)}, {"F1", 'r', figure("f1", 2)}, {"same", 'r', figure("same_answer", 2)}});
  add({{"KL", 'r', figure("kl", 4)},
       {"cache", 'r', bytes},
       {"shrink", 'r', figure("shrink", 1, "x")},
       {"tok/s", 'r', figure("decode_tok_s", 1)},
       {"best", 'l', star}});
  return columns;
}

std::vector<std::string> Report::header() const {
  std::vector<std::string> titles;
  std::ranges::transform(columns(), std::back_inserter(titles), &Column::title);
  return titles;
}

std::string Report::alignments() const {
  std::string letters;
  std::ranges::transform(columns(), std::back_inserter(letters), &Column::alignment);
  return letters;
}

std::vector<std::string> Report::cells(const OrderedJson& result) const {
  std::vector<std::string> cells;
  std::ranges::transform(columns(), std::back_inserter(cells),
                         [&](const Column& column) { return column.cell(result); });
  return cells;
}

std::vector<std::vector<std::string>> Report::table() const {
  std::vector<std::vector<std::string>> table{cells(uncompressed_)};
  for (const OrderedJson& result : results_) table.push_back(cells(result));
  return table;
}

Chart Report::chart(const Measure& x, const Measure& y) const {
  Chart chart{x.label, y.label, {}, figure_in(uncompressed_, y.key)};
  for (const OrderedJson& result : results_) {
    const std::string name = series_of(result);
    auto series = std::ranges::find(chart.series, name, &Chart::Series::name);
    if (series == chart.series.end()) series = chart.series.insert(series, {name, {}});
    const std::string budget = budget_of(result);
    series->points.push_back(
        {.x = figure_in(result, x.key) / x.unit,
         .y = figure_in(result, y.key),
         .marked = std::string_view(y.key) == quality() && result.at("best_trade_off").get<bool>(),
         .tooltip =
             fmt::format("{}{}: {:.4g}, {:.1f} times smaller", with_type(result.at("press"), result),
                         budget == "-" ? "" : " at " + budget, figure_in(result, y.key), figure_in(result, "shrink"))});
  }
  return chart;
}

Chart Report::quality_chart() const { return chart({"cache_bytes", "cache (MiB)", 0x1p20}, {quality(), quality()}); }

Chart Report::divergence_chart() const {
  Chart divergence = chart({"shrink", shrink_label}, {"kl", "KL divergence (nats a token)"});
  divergence.logarithmic_y = true;
  divergence.uncompressed.reset();  // Its 0 has no place on that axis.
  return divergence;
}

std::string Report::quality_svg() const { return quality_chart().svg(/*standalone=*/true); }
std::string Report::divergence_svg() const { return divergence_chart().svg(/*standalone=*/true); }

std::string Report::html() const {
  std::string body =
      "<h2>Quality against memory</h2>\n<p>A ringed point is a best trade-off: no other is as small and better. "
      "Equal scores go by KL divergence.</p>\n";
  body += quality_chart().svg();
  body +=
      "<h2>Divergence against memory</h2>\n<p>From the uncompressed model, over the tokens of its answer. Lower and "
      "further right is better.</p>\n";
  body += divergence_chart().svg();
  if (has_answers()) {
    body += "<h2>The same answers</h2>\n<p>The share that equal the uncompressed model's, word for word.</p>\n";
    body += chart({"shrink", shrink_label}, {"same_answer", "share of answers"}).svg();
  }
  body += "<h2>Speed against memory</h2>\n<p>Of one answer at a time.</p>\n";
  body += chart({"shrink", shrink_label}, {"decode_tok_s", "decoded tokens a second"}).svg();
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
