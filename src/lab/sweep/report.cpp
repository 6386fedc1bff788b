#include "sweep/report.hpp"

#include <set>

#include "core/files.hpp"
#include "report/page.hpp"

namespace kvpress::detail {
namespace {

/// The uncompressed model's first.
using Results = std::span<const VariantResult>;

std::string budget_of(const Variant& variant) {
  if (variant.budget) return fmt::format("{} kept", *variant.budget);
  return variant.compression_ratio ? Json(*variant.compression_ratio).dump() : "-";
}

std::string type_of(const Variant& variant) {
  return variant.cache_dtype == "auto" ? "-" : variant.cache_dtype + (variant.earlier_quantizer ? " (old)" : "");
}

std::string with_age(const std::string& name, const Variant& variant) {
  return variant.is_of_earlier_method() ? name + " (old)" : name;
}

std::string with_type(const std::string& plain_name, const Variant& variant) {
  const std::string name = with_age(plain_name, variant);
  return variant.cache_dtype == "auto" ? name : fmt::format("{}, {}", name, type_of(variant));
}

/// The sizes of `auto` make one curve, and so do its losses, as the ratios of another press do.
std::string series_of(const Variant& variant) {
  const size_t option_end = variant.spec.starts_with("auto(") ? variant.spec.find('=') : std::string::npos;
  return with_type(option_end == std::string::npos ? variant.press : variant.spec.substr(0, option_end) + ")", variant);
}

const char* quality_name(Results results) { return results[0].is_text() ? "perplexity" : "score"; }

Interval quality_of(const Result& result) {
  const Interval score = result.score();
  return result.is_text() ? Interval{1 / score.mean, 1 / score.high, 1 / score.low} : score;
}

OrderedJson result_line(const VariantResult& own, const Result& uncompressed, OrderedJson settings) {
  OrderedJson line = own.variant.json();
  add_interval(line, "score", own.score());
  add_interval(line, "score_change", own.score_change(uncompressed).interval);
  if (own.is_text()) {
    add_interval(line, "perplexity", quality_of(own));
  } else {
    line.update({{"exact_match", own.mean(&Outcome::exact_match)},
                 {"f1", own.mean(&Outcome::f1)},
                 {"same_answer", own.mean(&Outcome::same_answer)},
                 {"turned_wrong", own.turned_wrong(uncompressed)},
                 {"right_uncompressed", uncompressed.count(&Outcome::is_right)}});
  }
  add_interval(line, "kl", own.kl());
  std::set<size_t> contexts;
  for (const Outcome& outcome : own.outcomes) contexts.insert(outcome.item->cluster);
  line.update({{"cache_bytes", std::llround(own.mean(&Outcome::cache_bytes))},
               {"uncompressed_bytes", std::llround(own.uncompressed_bytes)},
               {"shrink", own.shrink()},
               {"measured_ratio", own.mean(&Outcome::measured_ratio)},
               {"decode_tok_s", own.tokens_per_second()},
               {"compress_s", own.mean(&Outcome::compress_seconds)},
               {"context_tokens", own.mean(&Outcome::context_tokens)},
               {"samples", own.outcomes.size()},
               {"contexts", contexts.size()},
               {"undecided", own.count(&Outcome::is_undecided)},
               {"cut_off_thinking", own.count(&Outcome::cut_off_thinking)},
               {"hit_token_limit", own.all_have(&Outcome::hit_token_limit) ? Json(own.hit_token_limit()) : Json()}});
  if (own.all_have(&Outcome::expected_kl))
    line["expected_kl"] = own.mean([](const Outcome& outcome) { return *outcome.expected_kl; });

  settings["cache_dtype"] = own.variant.cache_dtype;
  settings.update(own.variant.settings, /*merge_objects=*/true);
  if (own.variant.is_unverified()) {
    settings.erase("digests");
    settings["unverified"] = true;
  }
  line.update({{"best_trade_off", own.is_best}, {"settings", settings}});
  return line;
}

std::string format_ends(const Interval& interval, int decimals) {
  return interval.is_bounded() ? fmt::format("{1:.{0}f}-{2:.{0}f}", decimals, interval.low, interval.high) : "-";
}

/// With only the columns that name a result.
ResultTable named_rows(Results results) {
  ResultTable table;
  table.add("press", 'l', results, [](const VariantResult& own) {
    return with_age(own.variant.press, own.variant) + (own.variant.is_unverified() ? " (unverified)" : "");
  });
  table.add("ratio", 'r', results, [](const VariantResult& own) { return budget_of(own.variant); }, "-");
  table.add("type", 'l', results, [](const VariantResult& own) { return type_of(own.variant); }, "-");
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].is_best) table.marked.push_back(i);
  }
  return table;
}

ResultTable figure_table(Results results) {
  ResultTable table = named_rows(results);
  table.add(quality_name(results), 'r', results,
            [](const Result& own) { return fmt::format("{:.2f}", quality_of(own).mean); });
  table.add("95% CI", 'r', results, [](const Result& own) { return format_ends(quality_of(own), 2); });
  if (!results[0].is_text()) {
    table.add("EM", 'r', results, mean_cell(&Outcome::exact_match, 2));
    table.add("F1", 'r', results, mean_cell(&Outcome::f1, 2));
    table.add("same", 'r', results, mean_cell(&Outcome::same_answer, 2));
  }
  table.add("KL", 'r', results, mean_cell(&Outcome::kl, 4));
  table.add("cache", 'r', results, cache_cell);
  table.add("shrink", 'r', results, [](const VariantResult& own) { return fmt::format("{:.1f}x", own.shrink()); });
  table.add("tok/s", 'r', results,
            [](const VariantResult& own) { return fmt::format("{:.1f}", own.tokens_per_second()); });
  table.add("best", 'l', results, [](const VariantResult& own) { return own.is_best ? "*" : ""; });
  return table;
}

ResultTable change_table(Results results) {
  ResultTable table = named_rows(results);
  table.add("change in score", 'r', results, [&](const VariantResult& own) {
    return &own == &results[0] ? "-" : format_change(own.score_change(results[0]).interval, own.is_text() ? 4 : 2);
  });
  table.add("KL, 95% CI", 'r', results, [](const Result& own) { return format_ends(own.kl(), 4); });
  if (results[0].is_text()) return table;
  table.add("turned wrong", 'r', results, [&](const VariantResult& own) {
    return &own == &results[0]
               ? "-"
               : fmt::format("{} of {}", own.turned_wrong(results[0]), results[0].count(&Outcome::is_right));
  });
  table.add("cut", 'r', results, [](const Result& own) {
    return own.all_have(&Outcome::hit_token_limit) ? std::to_string(own.hit_token_limit()) : "?";
  });
  table.add("undecided", 'r', results, count_cell(&Outcome::is_undecided), "0");
  return table;
}

/// What a chart shows of each result: a figure, which may have an interval, against the cache's size.
struct Plot {
  std::string label;
  std::function<Interval(const VariantResult&)> figure;
  bool is_quality = false;  ///< It is drawn against bytes, with the best trade-offs ringed.
};

Interval without_bar(double value) { return {value, NAN, NAN}; }

Chart chart_of(Results results, const Plot& plot) {
  Chart chart{.x_label = plot.is_quality ? "cache (MiB)" : "times smaller than the full cache",
              .y_label = plot.label,
              .levels = {{"uncompressed", plot.figure(results[0]).mean}}};
  for (const VariantResult& own : results.subspan(1)) {
    const Interval y = plot.figure(own);
    chart.add(series_of(own.variant),
              {.x = plot.is_quality ? own.mean(&Outcome::cache_bytes) / 0x1p20 : own.shrink(),
               .y = y.mean,
               .marked = plot.is_quality && own.is_best,
               .tooltip = fmt::format("{}: {:.4g}, {:.1f} times smaller", own.title, y.mean, own.shrink()),
               .bar = y.is_bounded() ? std::optional(std::pair(y.low, y.high)) : std::nullopt});
  }
  return chart;
}

void add_charts(Page& page, Results results, const std::filesystem::path& folder) {
  const Chart quality = chart_of(results, {quality_name(results), quality_of, /*is_quality=*/true});
  page.add("Quality against memory",
           "Bars are 95% intervals, in which the questions about one context are one cluster. A ringed point is a best "
           "trade-off: it is above chance, and clearly better than all that are as small, by its score or else by KL "
           "divergence.",
           quality);
  write_atomically(folder / "quality.svg", quality.svg(/*standalone=*/true));

  Chart divergence = chart_of(results, {"KL divergence (nats a token)", &Result::kl});
  divergence.logarithmic_y = true;
  divergence.levels.clear();  // Its 0 has no place on that axis.
  page.add("Divergence against memory",
           "From the uncompressed model, over the tokens of its answer. Lower and further right is better.",
           divergence);
  write_atomically(folder / "divergence.svg", divergence.svg(/*standalone=*/true));

  const auto same = [](const Result& own) { return without_bar(own.mean(&Outcome::same_answer)); };
  if (!results[0].is_text()) {
    page.add("The same answers", "The share that equal the uncompressed model's, word for word.",
             chart_of(results, {"share of answers", same}));
  }
  const auto speed = [](const VariantResult& own) { return without_bar(own.tokens_per_second()); };
  page.add("Speed against memory", "Of one answer at a time.", chart_of(results, {"decoded tokens a second", speed}));
}

}  // namespace

VariantResult::VariantResult(Variant own) : variant(std::move(own)) {
  title = with_type(variant.press, variant) + (budget_of(variant) == "-" ? "" : " at " + budget_of(variant));
}

Report write_report(const std::filesystem::path& folder, Results results, const OrderedJson& settings,
                    const OrderedJson& machine) {
  Report report{.table = figure_table(results), .change_table = change_table(results), .page = folder / "report.html"};
  for (const VariantResult& own : results.subspan(1))
    report.lines += dump(result_line(own, results[0], settings)) + "\n";
  write_atomically(folder / "results.jsonl", report.lines);

  Page page;
  add_charts(page, results, folder);
  page.add("Results", "", report.table);
  std::string caption =
      "A change is from the uncompressed model, sample by sample. If its interval holds 0, it may be noise.";
  if (!results[0].is_text()) {
    caption +=
        " <i>Turned wrong</i> counts the uncompressed model's fully right answers that are no longer so. The column "
        "<i>cut</i> counts the answers that hit the token limit. An <i>undecided</i> one leaves open which "
        "answer it gives, and scores 0.";
  }
  page.add("", caption, report.change_table);

  OrderedJson shown = settings;
  shown.erase("cache_dtype");  // Each result has its own.
  shown.update(machine);
  ResultTable listed{.alignments = "ll"};
  for (const auto& [key, value] : shown.items())
    listed.rows.push_back({key, value.is_string() ? value.get<std::string>() : dump(value)});
  page.add("Settings", "", listed);

  std::vector<const Result*> answered;
  for (const Result& result : results) answered.push_back(&result);
  if (!results[0].is_text()) page.add_answers("Answers", answered);
  page.write(report.page, "What compression costs " + settings.at("model").get<std::string>());
  return report;
}

}  // namespace kvpress::detail
