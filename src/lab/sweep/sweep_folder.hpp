#pragma once

#include <kvpress/press/registry.hpp>

#include "report/answers.hpp"
#include "store/driver.hpp"
#include "sweep/evaluator.hpp"
#include "sweep/sample_source.hpp"
#include "sweep/summary.hpp"
#include "sweep/sweep_journal.hpp"

namespace kvpress::detail {

/// What a stored outcome was measured under.
struct Variant {
  std::string spec;
  std::string cache_dtype = "auto";
  /// It was quantized token by token and without calibration, which this program cannot repeat.
  bool earlier_quantizer = false;

  static Variant uncompressed() { return {"uncompressed"}; }
  auto operator<=>(const Variant&) const = default;
};

/// Where `setup` and `source` leave open how samples are made and read, a folder that has some decides, so that it can
/// resume.
void take_stored_choices(const std::filesystem::path& folder, RunSetup& setup, SampleSource& source,
                         const Notify& note);

/// The folder of an evaluation. It has a line for each sample and variant in samples.jsonl, so that a sweep resumes and
/// grows by further presses, cache types and samples, and in settings.json all that those lines depend on.
class SweepFolder {
 public:
  /// What a run asks for.
  struct Sweep {
    OrderedJson settings;
    /// Each has `press`, `spec`, `compression_ratio`, `budget`, `cache_dtype`, and `settings` that add to the sweep's.
    std::vector<OrderedJson> presses;
    std::span<const Sample> samples;
    std::string_view text;  ///< What the samples were cut from, if any
    reasoning::Rank rank;
  };

  /// Throws, and loses nothing, if the folder's results would be stale. Stored replies are graded again, as the rules
  /// may have changed. The samples, the text, `evaluator` and `registry` must outlive the object.
  SweepFolder(std::filesystem::path folder, Sweep sweep, const Evaluator& evaluator, const Registry& registry);

  /// For one of several ranks, after its work: takes in what all that have ended have stored, and makes the others wait
  /// from now on.
  void join_other_ranks();

  bool has(const Variant& variant, int64_t sample) const;
  /// Does nothing if that outcome is stored already.
  void add(const Variant& variant, int64_t sample, const Outcome& outcome);

  /// The sweep's own, with the samples' digest.
  const OrderedJson& settings() const { return settings_; }
  /// One for each press that has all the samples, from this run and earlier ones.
  std::vector<OrderedJson> results() const;
  OrderedJson uncompressed_result() const;
  /// Each sample with the uncompressed model's answer, and then with those of results(). None for text.
  std::vector<AnsweredSample> answers() const;
  /// What a reader of the results must know.
  std::vector<std::string> warnings() const;

 private:
  void open();
  Json stored_settings() const;
  void resume(const Json& stored);
  void keep_earlier(const std::vector<OrderedJson>& earlier);
  void grade_again();
  /// Of a stored line or press.
  Variant variant_of(const Field& entry) const;
  OrderedJson read_press(const Field& entry) const;
  Grade grade_of(int64_t sample, const Json& line) const;
  OrderedJson grade_fields(int64_t sample, const Grade& grade, const Json& line) const;
  std::vector<OrderedJson> presses_without_list() const;
  std::vector<OrderedJson> finished_presses() const;
  SampleLines lines_of(const Variant& variant) const { return {lines_.at(variant), folder_ / "samples.jsonl"}; }
  int64_t stored_samples(const Variant& variant) const;
  OrderedJson summary(const Variant& variant) const;
  [[noreturn]] void refuse(const std::string& difference) const;

  std::filesystem::path folder_;
  Sweep asked_;
  std::span<const Sample> samples_;
  const Evaluator& evaluator_;
  const Registry& registry_;

  // As asked for, together with what is stored.
  OrderedJson settings_;
  std::vector<OrderedJson> presses_;
  std::optional<SweepJournal> journal_;
  std::map<Variant, std::map<int64_t, Json>> lines_;  ///< By sample
  std::map<int64_t, std::string> other_references_;   ///< This run's uncompressed replies, where the stored ones differ
};

}  // namespace kvpress::detail
