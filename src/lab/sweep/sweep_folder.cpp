#include "sweep/sweep_folder.hpp"

#include "store/run_settings.hpp"
#include "store/upgrade.hpp"

namespace kvpress::detail {
namespace {

/// Still without its grades.
Outcome read_outcome(const Field& line, const Sample& sample) {
  const auto whole = [&](const char* key) { return std::llround(line[key].number()); };
  Outcome outcome{.text = line["text"].text(),
                  .score = sample.is_text() ? line["score"].number() : 0,
                  .kl = line["kl"].number(),
                  .context_tokens = whole("context_tokens"),
                  .cache_bytes = whole("cache_bytes"),
                  .measured_ratio = line["measured_ratio"].number(),
                  .compress_seconds = line["compress_s"].number(),
                  .decode_steps = whole("decode_steps"),
                  .decode_seconds = line["decode_s"].number()};
  if (line["hit_token_limit"]) outcome.hit_token_limit = line["hit_token_limit"].flag_or(false);
  if (line["uncompressed_text"]) outcome.uncompressed_text = line["uncompressed_text"].text();
  if (line["expected_kl"]) outcome.expected_kl = line["expected_kl"].number();
  return outcome;
}

OrderedJson grade_fields(const Outcome& outcome, const Sample& sample) {
  OrderedJson fields{{"score", outcome.score}, {"cut_off_thinking", outcome.cut_off_thinking}};
  if (sample.is_text()) return fields;
  fields.update({{"exact_match", outcome.exact_match}, {"f1", outcome.f1}, {"undecided", outcome.is_undecided}});
  if (sample.problem) fields["extracted"] = outcome.extracted;
  fields["same_answer"] = outcome.same_answer;
  return fields;
}

OrderedJson outcome_fields(const Outcome& outcome, const Sample& sample) {
  OrderedJson fields{{"task", sample.task}, {"text", outcome.text}};
  if (outcome.hit_token_limit) fields["hit_token_limit"] = *outcome.hit_token_limit;
  if (outcome.uncompressed_text) fields["uncompressed_text"] = *outcome.uncompressed_text;
  fields.update(grade_fields(outcome, sample));
  fields.update({{"kl", outcome.kl},
                 {"context_tokens", outcome.context_tokens},
                 {"cache_bytes", outcome.cache_bytes},
                 {"measured_ratio", outcome.measured_ratio},
                 {"compress_s", outcome.compress_seconds},
                 {"decode_steps", outcome.decode_steps},
                 {"decode_s", outcome.decode_seconds}});
  if (outcome.expected_kl) fields["expected_kl"] = *outcome.expected_kl;
  return fields;
}

}  // namespace

SweepFolder::SweepFolder(std::filesystem::path folder, std::span<const Sample> samples, std::string_view text)
    : folder_(std::move(folder)), samples_(samples), text_(text) {}

void SweepFolder::open(Manifest asked, const Rank& rank, const Registry& registry) {
  manifest_ = std::move(asked);
  outcomes_.clear();
  std::vector<Record> lines = store_.emplace(folder_ / "samples", Store::Layout::merged, rank).take_lines();
  if (!lines.empty() || store_->has_busy_ranks()) resume(std::move(lines), registry);
  write_atomically(folder_ / "settings.json", dump(manifest_.json(), 2) + "\n");
}

void SweepFolder::resume(std::vector<Record> lines, const Registry& registry) {
  Json stored = read_sweep_settings(folder_);
  manifest_.resume(folder_, stored, samples_, text_);
  upgrade_sweep(folder_, stored, lines, registry);
  std::vector<std::pair<int64_t, Outcome*>> places;
  for (const Record& line : lines) {
    const Field fields(line.fields, line.place);
    const int64_t sample = fields["sample"].integer(0, std::ssize(samples_) - 1);
    places.emplace_back(sample, &(outcomes_[Variant::key_in(fields)][sample] = read_outcome(fields, samples_[sample])));
  }
  manifest_.keep_earlier(folder_, stored, samples_.size(), std::bind_front(&SweepFolder::count, this));

  // A line that only lacks a measure stays in the file as it is.
  bool is_regraded = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    const auto [sample, outcome] = places[i];
    grade(sample, *outcome);
    const Json grades = grade_fields(*outcome, samples_[sample]);
    for (const auto& [key, value] : grades.items())
      is_regraded = is_regraded || lines[i].fields.value(key, value) != value;
    lines[i].fields.update(grades);
  }
  if (is_regraded) store_->replace(lines);
}

size_t SweepFolder::count(const Variant& variant) const {
  const auto found = outcomes_.find(variant.key());
  return found == outcomes_.end() ? 0 : found->second.size();
}

bool SweepFolder::has(const Variant& variant, int64_t sample) const {
  return count(variant) > 0 && outcomes_.at(variant.key()).contains(sample);
}

/// Only the uncompressed model's own outcome comes before that is stored.
void SweepFolder::grade(int64_t sample, Outcome& outcome) const {
  const std::string& stored = has({}, sample) ? outcomes_.at(Variant().key()).at(sample).text : outcome.text;
  samples_[sample].grade(outcome, outcome.uncompressed_text.value_or(stored));
}

void SweepFolder::add(const Variant& variant, int64_t sample, Outcome outcome) {
  std::map<int64_t, Outcome>& stored = outcomes_[variant.key()];
  if (stored.contains(sample)) {
    // Another build or device may word an answer differently, which is no fault of the presses that follow.
    if (variant.key() == Variant().key() && stored.at(sample).text != outcome.text)
      other_references_[sample] = outcome.text;
    return;
  }
  if (other_references_.contains(sample)) outcome.uncompressed_text = other_references_.at(sample);
  grade(sample, outcome);
  OrderedJson line{{"spec", variant.spec}, {"cache_dtype", variant.cache_dtype}, {"sample", sample}};
  if (variant.revision > 0) line["revision"] = variant.revision;
  line.update(outcome_fields(outcome, samples_[sample]));
  store_->append(line);
  stored[sample] = std::move(outcome);
}

std::vector<VariantResult> SweepFolder::results() const {
  std::vector<std::shared_ptr<const Item>> items;
  for (const Sample& sample : samples_) items.push_back(std::make_shared<Item>(sample.item(std::ssize(items))));
  std::vector<Variant> variants = manifest_.variants;
  variants.emplace(variants.begin());
  std::vector<VariantResult> results;
  for (const Variant& variant : variants) {
    if (count(variant) < samples_.size()) continue;
    VariantResult& result = results.emplace_back(variant);
    for (const auto& [sample, stored] : outcomes_.at(variant.key())) {
      Outcome& outcome = result.outcomes.emplace_back(stored);
      outcome.item = items[sample];
      grade(sample, outcome);  // The uncompressed model's answer may have been made after it.
    }
  }
  return results;
}

std::vector<std::string> SweepFolder::warnings() const {
  std::vector<std::string> warnings;
  if (std::ranges::any_of(manifest_.variants, &Variant::is_unverified)) warnings.push_back(unverified_warning(folder_));
  const auto warn_of_old = [&](std::string_view what) {
    warnings.push_back(fmt::format(
        "{} has results of an earlier {}. They are marked as old and never mixed with new ones, so a press that is "
        "asked for again is measured anew",
        folder_.string(), what));
  };
  if (std::ranges::any_of(manifest_.variants, &Variant::earlier_quantizer)) warn_of_old("quantizer");
  if (std::ranges::any_of(manifest_.variants, &Variant::is_of_earlier_method)) warn_of_old("version of a press");
  for (const auto& [key, outcomes] : outcomes_) {
    if (outcomes.size() == samples_.size()) continue;
    const auto& [spec, cache_dtype, earlier_quantizer, revision] = key;
    const char* advice = "give it as --press to finish it";
    if (Variant{.spec = spec, .revision = revision}.is_of_earlier_method()) advice = "its press has changed since";
    if (earlier_quantizer) advice = "the earlier quantizer cannot finish it";
    warnings.push_back(fmt::format("{}{} has only {} of {} samples, and is left out; {}", spec,
                                   cache_dtype == "auto" ? "" : " in " + cache_dtype, outcomes.size(), samples_.size(),
                                   advice));
  }
  return warnings;
}

}  // namespace kvpress::detail
