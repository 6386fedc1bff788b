#pragma once

#include <kvpress/press/registry.hpp>

#include "eval/evaluator.hpp"
#include "runs/journal.hpp"

namespace kvpress::detail {

/// The spec under which the uncompressed model's outcomes are stored.
constexpr const char* uncompressed_spec = "uncompressed";

/// The folder of an evaluation. It has a line for each sample and press in samples.jsonl, so that a sweep resumes and
/// grows by further presses, and in settings.json all that those lines depend on.
class SweepFolder {
 public:
  /// Each of `presses` has `press`, `spec`, `compression_ratio`, `budget`, and `settings` that add to the sweep's.
  /// Throws, and changes nothing, if the folder's results would be stale. Stored replies are graded again, as the rules
  /// may have changed. `samples` must outlive the object; `text` is what they were cut from, if any.
  SweepFolder(const std::filesystem::path& folder, OrderedJson settings, std::vector<OrderedJson> presses,
              std::span<const Sample> samples, std::string_view text, const Evaluator& evaluator,
              const Registry& registry);

  bool has(const std::string& spec, int64_t sample) const;
  /// Does nothing if that outcome is stored already.
  void add(const std::string& spec, int64_t sample, const Outcome& outcome);

  /// The sweep's own, with the samples' digest.
  const OrderedJson& settings() const { return settings_; }
  /// One for each press that has all the samples, from this run and earlier ones.
  std::vector<OrderedJson> results() const;
  OrderedJson uncompressed_result() const;
  /// What a reader of the results must know.
  std::vector<std::string> warnings() const;

 private:
  void resume(const Json& stored, const Registry& registry);
  void keep_earlier(const std::vector<OrderedJson>& earlier);
  void grade_again(const Evaluator& evaluator);
  std::vector<OrderedJson> presses_without_list(const Registry& registry) const;
  int64_t stored_samples(const std::string& spec) const;
  OrderedJson summary(const std::string& spec) const;
  [[noreturn]] void refuse(const std::string& difference) const;

  std::filesystem::path folder_;
  OrderedJson settings_;
  std::vector<OrderedJson> presses_;
  std::span<const Sample> samples_;
  Journal journal_;
  std::map<std::string, std::map<int64_t, Json>> lines_;  ///< By spec and sample
};

}  // namespace kvpress::detail
