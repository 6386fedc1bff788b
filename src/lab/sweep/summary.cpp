#include "sweep/summary.hpp"

#include <numeric>
#include <set>

#include "grading/intervals.hpp"

namespace kvpress::detail {
namespace {

/// Graders that look for words give about this much to any fluent text.
constexpr double least_chance = 0.05;
/// Slack and bookkeeping alone make caches with the same entries differ by about this much.
constexpr double same_size = 1.05;

/// Questions about one context are one cluster, also where each is compressed with it. Each window of a text is one.
std::vector<size_t> clusters_of(std::span<const Sample> samples) {
  std::vector<size_t> clusters;
  for (const Sample& sample : samples) {
    if (sample.is_text()) {
      clusters.push_back(clusters.size());
    } else {
      clusters.push_back(sample.cluster ? *sample.cluster : std::hash<std::string>()(*sample.context));
    }
  }
  return clusters;
}

/// For text, of the mean log-probability.
Interval score_change(const SampleLines& own, const SampleLines& other, Clusters clusters, bool is_text) {
  const auto interval = is_text ? mean_change_interval : score_change_interval;
  return interval(own.column("score"), other.column("score"), clusters);
}

void add_interval(OrderedJson& result, const std::string& key, const Interval& interval) {
  result.update({{key, interval.mean}, {key + "_low", interval.low}, {key + "_high", interval.high}});
}

/// The score is the geometric mean of the tokens' probabilities, so that higher is better everywhere.
OrderedJson text_quality(const SampleLines& own, const SampleLines& uncompressed, Clusters clusters) {
  const auto [mean, low, high] = mean_interval(own.column("score"), clusters);
  const Interval change = score_change(own, uncompressed, clusters, /*is_text=*/true);
  const auto as_difference = [&](double log_ratio) {
    return std::exp(uncompressed.mean("score")) * std::expm1(log_ratio);
  };
  OrderedJson result = OrderedJson::object();
  add_interval(result, "score", {std::exp(mean), std::exp(low), std::min(1.0, std::exp(high))});
  add_interval(result, "score_change",
               {as_difference(change.mean), as_difference(change.low), as_difference(change.high)});
  add_interval(result, "perplexity", {std::exp(-mean), std::max(1.0, std::exp(-high)), std::exp(-low)});
  return result;
}

OrderedJson answer_quality(const SampleLines& own, const SampleLines& uncompressed, Clusters clusters) {
  OrderedJson result = OrderedJson::object();
  add_interval(result, "score", score_interval(own.column("score"), clusters));
  add_interval(result, "score_change", score_change(own, uncompressed, clusters, /*is_text=*/false));
  for (const char* const key : {"exact_match", "f1", "same_answer"}) result[key] = own.mean(key);
  return result;
}

int64_t count_with(const SampleLines& lines, const char* flag) {
  return std::ranges::count_if(lines.all(), [&](const Field& line) { return line[flag].flag_or(false); });
}

bool all_have(const SampleLines& lines, const char* key) {
  return std::ranges::all_of(lines.all(), [&](const Field& line) { return static_cast<bool>(line[key]); });
}

/// By its score, or where the scores do not tell them apart, by KL.
bool is_clearly_better(const SampleLines& one, const SampleLines& other, Clusters clusters, bool is_text) {
  const Interval score = score_change(one, other, clusters, is_text);
  if (score.low > 0 || score.high < 0) return score.low > 0;
  return mean_change_interval(one.column("kl"), other.column("kl"), clusters).high < 0;
}

bool is_rival(const Contender& other, const Contender& own) {
  if (other.identity == own.identity) return false;
  const bool is_own_control = other.is_control && !own.size_asked.is_null() && other.size_asked == own.size_asked;
  return is_own_control || other.lines.mean("cache_bytes") <= same_size * own.lines.mean("cache_bytes");
}

}  // namespace

SampleLines::SampleLines(const std::map<int64_t, Json>& lines, const std::string& source) {
  for (const auto& entry : lines) lines_.emplace_back(entry.second, source);
}

std::vector<double> SampleLines::column(const char* key) const {
  std::vector<double> values;
  values.reserve(lines_.size());
  for (const Field& line : lines_) values.push_back(line[key].number());
  return values;
}

double SampleLines::mean(const char* key) const {
  const std::vector<double> values = column(key);
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

OrderedJson summarize(const SampleLines& own, const SampleLines& uncompressed, std::span<const Sample> samples,
                      int64_t token_bytes) {
  const std::vector<size_t> clusters = clusters_of(samples);
  const auto quality = samples.front().is_text() ? text_quality : answer_quality;
  OrderedJson result = quality(own, uncompressed, clusters);
  const Interval kl = mean_interval(own.column("kl"), clusters);
  add_interval(result, "kl", {kl.mean, std::max(0.0, kl.low), kl.high});
  const double uncompressed_bytes = own.mean("context_tokens") * static_cast<double>(token_bytes);
  const bool knows_limit = all_have(own, "hit_token_limit");
  result.update({{"cache_bytes", std::llround(own.mean("cache_bytes"))},
                 {"uncompressed_bytes", std::llround(uncompressed_bytes)},
                 {"shrink", uncompressed_bytes / std::max(own.mean("cache_bytes"), 1.0)},
                 {"measured_ratio", own.mean("measured_ratio")},
                 {"decode_tok_s", own.mean("decode_steps") / own.mean("decode_s")},
                 {"compress_s", own.mean("compress_s")},
                 {"context_tokens", own.mean("context_tokens")},
                 {"samples", own.all().size()},
                 {"contexts", std::set(clusters.begin(), clusters.end()).size()},
                 {"undecided", count_with(own, "undecided")},
                 {"cut_off_thinking", count_with(own, "cut_off_thinking")},
                 {"hit_token_limit", knows_limit ? Json(count_with(own, "hit_token_limit")) : Json()}});
  if (all_have(own, "expected_kl")) result["expected_kl"] = own.mean("expected_kl");
  return result;
}

std::vector<bool> best_trade_offs(std::span<const Contender> contenders, std::span<const Sample> samples) {
  const bool is_text = samples.front().is_text();
  const std::vector<size_t> clusters = clusters_of(samples);
  double guessing = 0;
  for (const Sample& sample : samples) guessing += sample.chance() / static_cast<double>(samples.size());
  const auto is_above_chance = [&](const SampleLines& lines) {
    return is_text || score_interval(lines.column("score"), clusters).low > std::max(guessing, least_chance);
  };
  std::vector<bool> are_best;
  for (const Contender& own : contenders) {
    const auto is_beaten = [&](const Contender& other) {
      return is_clearly_better(own.lines, other.lines, clusters, is_text);
    };
    const auto stands_in_way = [&](const Contender& other) { return is_rival(other, own) && !is_beaten(other); };
    are_best.push_back(!own.is_control && is_above_chance(own.lines) && std::ranges::any_of(contenders, is_beaten) &&
                       std::ranges::none_of(contenders, stands_in_way));
  }
  return are_best;
}

}  // namespace kvpress::detail
