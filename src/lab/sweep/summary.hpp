#pragma once

#include <map>

#include "core/json.hpp"
#include "sweep/samples.hpp"

// From the stored lines of an evaluation to its figures.
namespace kvpress::detail {

/// The lines of one press, for all samples in their order.
class SampleLines {
 public:
  /// `lines` must outlive the object.
  SampleLines(const std::map<int64_t, Json>& lines, const std::string& source);

  const std::vector<Field>& all() const { return lines_; }
  std::vector<double> column(const char* key) const;
  double mean(const char* key) const;

 private:
  std::vector<Field> lines_;
};

/// The figures of a line of results.jsonl. `token_bytes` are those of one token's uncompressed keys and values.
OrderedJson summarize(const SampleLines& own, const SampleLines& uncompressed, std::span<const Sample> samples,
                      int64_t token_bytes);

struct Contender {
  SampleLines lines;
  std::string identity;     ///< Equal for a press that was asked for twice
  Json size_asked;          ///< The ratio, budget and type of cache. Null without a ratio or a budget.
  bool is_control = false;  ///< It chooses at random.
};

/// Which are best trade-offs: those that score above chance, and are clearly better than every other that is about as
/// small or smaller. docs/evaluation.md has the rule.
std::vector<bool> best_trade_offs(std::span<const Contender> contenders, std::span<const Sample> samples);

}  // namespace kvpress::detail
