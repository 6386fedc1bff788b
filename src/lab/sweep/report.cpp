#include "sweep/report.hpp"

#include <fmt/format.h>

#include "report/html.hpp"
#include "text/display.hpp"

namespace kvpress::detail {
namespace {

double figure_in(const OrderedJson& result, const std::string& key) { return result.at(key).get<double>(); }

Interval interval_in(const OrderedJson& result, const std::string& key) {
  return {figure_in(result, key), figure_in(result, key + "_low"), figure_in(result, key + "_high")};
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

bool is_best(const OrderedJson& result) { return result.value("best_trade_off", false); }

auto figure_cell(const char* key, int decimals, const char* unit = "") {
  return [=](const OrderedJson& result) { return fmt::format("{:.{}f}{}", figure_in(result, key), decimals, unit); };
}

auto interval_cell(const char* key, int decimals) {
  return [=](const OrderedJson& result) {
    const Interval own = interval_in(result, key);
    return own.is_bounded() ? fmt::format("{1:.{0}f}-{2:.{0}f}", decimals, own.low, own.high) : "-";
  };
}

}  // namespace

Report::Report(std::vector<OrderedJson> results, OrderedJson uncompressed, OrderedJson settings)
    : results_(std::move(results)), uncompressed_(std::move(uncompressed)), settings_(std::move(settings)) {}

std::string Report::title_of(const OrderedJson& result) {
  return with_type(result.at("press"), result) + (has_budget(result) ? " at " + budget_of(result) : "");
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

std::vector<Report::Column> Report::figure_columns() const {
  const auto bytes = [](const OrderedJson& result) { return format_bytes(result.at("cache_bytes").get<int64_t>()); };
  const auto star = [](const OrderedJson& result) { return is_best(result) ? "*" : ""; };
  std::vector<Column> columns{{quality(), 'r', figure_cell(quality(), 2)},
                              {"95% CI", 'r', interval_cell(quality(), 2)}};
  const auto add = [&](std::initializer_list<Column> more) { columns.insert(columns.end(), more); };
  if (has_answers()) {
    add({{"EM", 'r', figure_cell("exact_match", 2)},
         {"F1", 'r', figure_cell("f1", 2)},
         {"same", 'r', figure_cell("same_answer", 2)}});
  }
  add({{"KL", 'r', figure_cell("kl", 4)},
       {"cache", 'r', bytes},
       {"shrink", 'r', figure_cell("shrink", 1, "x")},
       {"tok/s", 'r', figure_cell("decode_tok_s", 1)},
       {"best", 'l', star}});
  return columns;
}

std::vector<Report::Column> Report::change_columns() const {
  const auto change = [this](const OrderedJson& result) {
    return &result == &uncompressed_ ? "-" : format_change(interval_in(result, "score_change"), has_answers() ? 2 : 4);
  };
  const auto at_limit = [](const OrderedJson& result) {
    return result.at("hit_token_limit").is_null() ? "?" : result.at("hit_token_limit").dump();
  };
  std::vector<Column> columns{{"change in score", 'r', change}, {"KL, 95% CI", 'r', interval_cell("kl", 4)}};
  if (has_answers()) columns.push_back({"cut", 'r', at_limit});
  const auto has_undecided = [](const OrderedJson& result) { return result.at("undecided") > 0; };
  if (has_undecided(uncompressed_) || std::ranges::any_of(results_, has_undecided))
    columns.push_back({"undecided", 'r', figure_cell("undecided", 0)});
  return columns;
}

ResultTable Report::table_of(const std::vector<Column>& figures) const {
  const auto name = [](const OrderedJson& result) {
    const bool is_unverified = result.contains("settings") && result.at("settings").contains("unverified");
    return result.at("press").get<std::string>() + (is_unverified ? " (unverified)" : "");
  };
  std::vector<Column> columns{{"press", 'l', name}};
  if (std::ranges::any_of(results_, has_budget)) columns.push_back({"ratio", 'r', budget_of});
  if (std::ranges::any_of(results_, has_own_type)) columns.push_back({"type", 'l', type_of});
  columns.insert(columns.end(), figures.begin(), figures.end());

  ResultTable table{.rows = std::vector<std::vector<std::string>>(1 + results_.size())};
  for (const Column& column : columns) {
    table.header.push_back(column.title);
    table.alignments += column.alignment;
    table.rows[0].push_back(column.cell(uncompressed_));
    for (size_t i = 0; i < results_.size(); ++i) table.rows[1 + i].push_back(column.cell(results_[i]));
  }
  return table;
}

Chart Report::chart(const Measure& x, const Measure& y) const {
  Chart chart{.x_label = x.label, .y_label = y.label, .levels = {{"uncompressed", figure_in(uncompressed_, y.key)}}};
  for (const OrderedJson& result : results_) {
    const std::string name = series_of(result);
    auto series = std::ranges::find(chart.series, name, &Chart::Series::name);
    if (series == chart.series.end()) series = chart.series.insert(series, {name, {}});
    Chart::Point point{.x = figure_in(result, x.key) / x.unit,
                       .y = figure_in(result, y.key),
                       .marked = std::string_view(y.key) == quality() && is_best(result),
                       .tooltip = fmt::format("{}: {:.4g}, {:.1f} times smaller", title_of(result),
                                              figure_in(result, y.key), figure_in(result, "shrink"))};
    if (result.contains(y.key + std::string("_low")) && interval_in(result, y.key).is_bounded())
      point.bar = {interval_in(result, y.key).low, interval_in(result, y.key).high};
    series->points.push_back(std::move(point));
  }
  return chart;
}

Chart Report::quality_chart() const { return chart({"cache_bytes", "cache (MiB)", 0x1p20}, {quality(), quality()}); }

Chart Report::divergence_chart() const {
  Chart divergence = chart({"shrink", shrink_label}, {"kl", "KL divergence (nats a token)"});
  divergence.logarithmic_y = true;
  divergence.levels.clear();  // Its 0 has no place on that axis.
  return divergence;
}

std::string Report::quality_svg() const { return quality_chart().svg(/*standalone=*/true); }
std::string Report::divergence_svg() const { return divergence_chart().svg(/*standalone=*/true); }

std::string Report::html(std::vector<AnsweredSample> samples) const {
  std::string body =
      "<h2>Quality against memory</h2>\n<p>Bars are 95% intervals, in which the questions about one context are one "
      "cluster. A ringed point is a best trade-off: it is above "
      "chance, and clearly better than all that are as small, by its score or else by KL divergence.</p>\n";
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

  body += "<h2>Results</h2>\n";
  std::vector<size_t> best_rows;
  for (size_t i = 0; i < results_.size(); ++i) {
    if (is_best(results_[i])) best_rows.push_back(1 + i);
  }
  body += table().html(best_rows);
  body += "<p>A change is from the uncompressed model, sample by sample. If its interval holds 0, it may be noise.";
  if (has_answers()) {
    body +=
        " The column <i>cut</i> counts the answers that hit the token limit. An <i>undecided</i> one leaves open which "
        "answer it gives, and scores 0.";
  }
  body += "</p>\n" + change_table().html(best_rows);

  ResultTable settings{.alignments = "ll"};
  for (const auto& [key, value] : settings_.items())
    settings.rows.push_back({key, value.is_string() ? value.get<std::string>() : dump(value)});
  body += "<h2>Settings</h2>\n" + settings.html();
  if (has_answers()) {
    body += "<h2>Answers</h2>\n<p>Those that compression changed come first.</p>\n" + answers_html(std::move(samples));
  }
  return html_page("What compression costs " + settings_.at("model").get<std::string>(), body);
}

}  // namespace kvpress::detail
