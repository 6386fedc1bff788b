#pragma once

#include <kvpress/press/registry.hpp>

#include "eval/evaluator.hpp"
#include "eval/sample_source.hpp"
#include "runs/journal.hpp"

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

/// Where `source` leaves open how samples are made, a folder that has some decides, so that it can resume.
SampleSource with_stored_choices(SampleSource source, const std::filesystem::path& folder, const Notify& note);

/// The folder of an evaluation. It has a line for each sample and variant in samples.jsonl, so that a sweep resumes and
/// grows by further presses and cache types, and in settings.json all that those lines depend on.
class SweepFolder {
 public:
  /// Each of `presses` has `press`, `spec`, `compression_ratio`, `budget`, `cache_dtype`, and `settings` that add to
  /// the sweep's. Throws, and changes nothing, if the folder's results would be stale. Stored replies are graded again,
  /// as the rules may have changed. `samples` and `evaluator` must outlive the object; `text` is what the samples were
  /// cut from, if any.
  SweepFolder(const std::filesystem::path& folder, OrderedJson settings, std::vector<OrderedJson> presses,
              std::span<const Sample> samples, std::string_view text, const Evaluator& evaluator,
              const Registry& registry);

  bool has(const Variant& variant, int64_t sample) const;
  /// Does nothing if that outcome is stored already.
  void add(const Variant& variant, int64_t sample, const Outcome& outcome);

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
  void grade_again();
  /// Of a stored line or press.
  Variant variant_of(const Field& entry) const;
  OrderedJson read_press(const Field& entry) const;
  OrderedJson grade_fields(int64_t sample, const Grade& grade) const;
  bool is_same_answer(int64_t sample, std::string_view answer) const;
  double share_of_same_answers(const Variant& variant) const;
  std::vector<OrderedJson> presses_without_list(const Registry& registry) const;
  int64_t stored_samples(const Variant& variant) const;
  OrderedJson summary(const Variant& variant) const;
  [[noreturn]] void refuse(const std::string& difference) const;

  std::filesystem::path folder_;
  OrderedJson settings_;
  std::vector<OrderedJson> presses_;
  std::span<const Sample> samples_;
  const Evaluator& evaluator_;
  Journal journal_;
  std::map<Variant, std::map<int64_t, Json>> lines_;  ///< By sample
  bool reference_changed_ = false;                    ///< The uncompressed model gave another answer than is stored.
};

}  // namespace kvpress::detail
