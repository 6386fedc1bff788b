#pragma once

#include <kvpress/press/registry.hpp>

#include "store/store.hpp"
#include "sweep/report.hpp"

namespace kvpress::detail {

/// The outcomes of an evaluation. Its folder has a line for each sample and variant, so that a sweep resumes and grows
/// by further presses, cache types and samples.
class SweepFolder {
 public:
  /// `text` is as for samples_digest(). It and the samples must outlive the object.
  SweepFolder(std::filesystem::path folder, std::span<const Sample> samples, std::string_view text);

  /// Takes a turn with the folder, and reads all that no busy rank holds. Throws, and loses nothing, if that would be
  /// stale under `asked`. Stored replies are graded again, as the rules may have changed.
  void open(Manifest asked, const Rank& rank, const Registry& registry);
  /// Ends the turn, and lets add() be called.
  void begin() { store_->begin(); }

  bool has(const Variant& variant, int64_t sample) const;
  /// Grades the outcome and stores it, unless there is one already.
  void add(const Variant& variant, int64_t sample, Outcome outcome);

  /// As asked for, together with what is stored.
  const Manifest& manifest() const { return manifest_; }
  /// The uncompressed model's, and then one for each variant that has all the samples, from this run and earlier ones.
  std::vector<VariantResult> results() const;
  /// What a reader of the results must know.
  std::vector<std::string> warnings() const;

 private:
  void resume(std::vector<Record> lines, const Registry& registry);
  size_t count(const Variant& variant) const;
  void grade(int64_t sample, Outcome& outcome) const;

  std::filesystem::path folder_;
  std::span<const Sample> samples_;
  std::string_view text_;
  Manifest manifest_;
  std::optional<Store> store_;
  std::map<Variant::Key, std::map<int64_t, Outcome>> outcomes_;  ///< By sample
  std::map<int64_t, std::string> other_references_;  ///< This run's uncompressed replies, where the stored ones differ
};

}  // namespace kvpress::detail
