#include "sweep/sweep_folder.hpp"

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "ops/type_names.hpp"
#include "store/run_settings.hpp"
#include "store/stored_specs.hpp"
#include "sweep/report.hpp"
#include "sweep/tasks.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

/// The settings that choose the samples. Only the samples' digest decides, so these serve to explain a difference.
constexpr std::array sample_settings{"tasks",       "context_tokens", "samples",   "max_new_tokens",
                                     "distractors", "haystack",       "plain_rows"};

/// `references` chooses which form of them counts.
std::string samples_digest(std::span<const Sample> samples, std::string_view text,
                           std::vector<std::string> Sample::* references = &Sample::answers) {
  uint64_t state = digest(0, text);
  for (const Sample& sample : samples) {
    const std::vector<std::string>& answers = (sample.*references).empty() ? sample.answers : sample.*references;
    state = digest(state, dump({*sample.context, sample.question, sample.answer_prefix, answers, sample.task,
                                sample.max_new_tokens}));
  }
  return fmt::format("{:016x}", state);
}

/// A folder without a list of presses has LibTorch's name for the type, and the samples of all tasks together.
Json in_flag_form(Json stored, const std::string& source) {
  if (stored.contains("presses")) return stored;
  const Field fields(stored, source);
  const std::string dtype = fields["dtype"].text();
  for (const NamedType& type : named_types) {
    if (type.float_type && dtype == c10::toString(*type.float_type)) stored["dtype"] = type.name;
  }
  stored["samples"] = fields["samples"].integer(0) / std::max<int64_t>(std::ssize(fields["tasks"].items()), 1);
  return stored;
}

std::string sweep_difference(Json stored, const Json& wanted) {
  if (!stored.contains("distractors") && !wanted.at("distractors").is_null()) stored["distractors"] = 0;
  const auto without_samples = [](Json settings) {
    for (const char* const key : sample_settings) settings.erase(key);
    for (const char* const key : {"samples_digest", "presses", "cache_dtype", "grown_from"}) settings.erase(key);
    return settings;
  };
  std::string difference = settings_difference(without_samples(stored), without_samples(wanted));
  if (!difference.empty() || stored.value("samples_digest", Json()) == wanted.at("samples_digest")) return difference;
  for (const char* const key : sample_settings) {
    if (stored.contains(key) && stored.at(key) != wanted.at(key))
      return first_difference({{key, stored.at(key)}}, {{key, wanted.at(key)}});
  }
  return "the samples are not the same: their text, their references or their max_new_tokens changed";
}

/// For an entry of the list of presses, which names its type.
Variant listed_variant(const OrderedJson& press) {
  return {press.at("spec").get<std::string>(), press.at("cache_dtype").get<std::string>(),
          press.value("earlier_quantizer", false)};
}

std::string variant_name(const Variant& variant) {
  return variant.cache_dtype == "auto" ? variant.spec : fmt::format("{} in {}", variant.spec, variant.cache_dtype);
}

/// For a press of which only the spec is left.
Json press_from_spec(const std::string& spec, const Registry& registry) {
  const TypedSpec typed = as_typed(spec, registry);
  Json press{{"spec", spec}, {"press", typed.press}};
  if (typed.compression_ratio) press["compression_ratio"] = *typed.compression_ratio;
  if (typed.budget) press["budget"] = *typed.budget;
  return press;
}

Json size_asked(const OrderedJson& press) {
  if (press.at("compression_ratio").is_null() && press.at("budget").is_null()) return nullptr;
  return OrderedJson::array({press.at("compression_ratio"), press.at("budget"), press.at("cache_dtype")});
}

Json digests_of(const OrderedJson& press) { return press.at("settings").value("digests", OrderedJson::object()); }

bool is_unverified(const OrderedJson& press) {
  return press.at("settings").contains("unverified") || lacks_digests(press.at("spec"), digests_of(press));
}

/// For a press that is asked for again. One that is finished was made by the program and on the machine of its own run.
void carry_over(const OrderedJson& earlier, OrderedJson& asked, bool is_finished) {
  OrderedJson& settings = asked.at("settings");
  const Json stored = digests_of(earlier);
  const Json wanted = digests_of(asked);
  const auto entries = wanted.items();
  const auto is_new = [&](const auto& entry) { return !stored.contains(entry.key()); };
  if (is_unverified(earlier) || std::any_of(entries.begin(), entries.end(), is_new)) settings["unverified"] = true;
  if (!is_finished) return;
  for (const char* const key : {"device", "threads", "kvpress"}) {
    settings.erase(key);
    if (earlier.at("settings").contains(key)) settings[key] = earlier.at("settings").at(key);
  }
}

}  // namespace

void take_stored_choices(const std::filesystem::path& folder, RunSetup& setup, SampleSource& source,
                         const Notify& note) {
  const std::filesystem::path file = folder / "settings.json";
  if (!is_regular_file(file) || !SweepJournal::has_lines(folder)) return;
  const Json settings = in_flag_form(read_json(file), file);
  const Field stored(settings, file);
  setup.resume(settings, folder);
  source.resumes = true;
  if (const Field counts = stored["grown_from"]) {
    for (const Field& count : counts.items()) source.earlier_counts.push_back(count.integer(1));
  }
  source.earlier_counts.push_back(stored["samples"].integer(0));
  // A folder from before these flags has neither distractors nor articles.
  source.plain_rows = source.plain_rows || stored["plain_rows"].flag_or(true);
  if (source.data.empty() && !source.distractors) {
    source.distractors = stored["distractors"] ? stored["distractors"].integer(0, TaskOptions::most_distractors) : 0;
    if (source.distractors == 0) note(folder.string() + " was made without distractors, and goes on so");
  }
}

SweepFolder::SweepFolder(std::filesystem::path folder, Sweep sweep, const Evaluator& evaluator,
                         const Registry& registry)
    : folder_(std::move(folder)),
      asked_(std::move(sweep)),
      samples_(asked_.samples),
      evaluator_(evaluator),
      registry_(registry) {
  asked_.settings["samples_digest"] = samples_digest(samples_, asked_.text);
  open();
  if (asked_.rank.world_size > 1) journal_->go_on_as(asked_.rank.rank);
}

void SweepFolder::join_other_ranks() {
  if (asked_.rank.world_size > 1) open();
}

void SweepFolder::open() {
  journal_.emplace(folder_, asked_.rank.world_size > 1);
  settings_ = asked_.settings;
  presses_ = asked_.presses;
  lines_.clear();
  if (!journal_->lines().empty() || journal_->has_busy_ranks()) {
    resume(stored_settings());
    grade_again();
  }
  OrderedJson all = settings_;
  all["presses"] = presses_;
  write_atomically(folder_ / "settings.json", dump(all, 2) + "\n");
}

/// With the digest of this run's samples, if the stored ones are those or the first of them.
Json SweepFolder::stored_settings() const {
  const std::filesystem::path file = folder_ / "settings.json";
  Json stored = in_flag_form(read_json(file), file);
  const Field fields(stored, file);
  const int64_t count = fields["samples"].integer(0) * std::max<int64_t>(std::ssize(fields["tasks"].items()), 1);
  const std::span<const Sample> first = samples_.first(std::min(count, std::ssize(samples_)));
  for (const auto references : {&Sample::answers, &Sample::written_answers}) {
    if (stored["samples_digest"] == samples_digest(first, asked_.text, references))
      stored["samples_digest"] = settings_.at("samples_digest").get<std::string>();
  }
  return stored;
}

void SweepFolder::refuse(const std::string& difference) const {
  fail("{} was made under other settings: {}. Choose another folder, or remove it", folder_.string(), difference);
}

/// What names no type has the folder's, and was stored when a folder had only one.
Variant SweepFolder::variant_of(const Field& entry) const {
  Variant variant{entry["spec"].text()};
  if (variant == Variant::uncompressed()) return variant;
  variant.cache_dtype = entry["cache_dtype"].text_or(settings_.at("cache_dtype").get<std::string>());
  const bool is_quantized = variant.cache_dtype != "auto" && !float_type_named(variant.cache_dtype);
  variant.earlier_quantizer = entry["earlier_quantizer"].flag_or(is_quantized && !entry["cache_dtype"]);
  return variant;
}

/// The members that name a press, in their order, from a line of results.jsonl or an entry of settings.json.
OrderedJson SweepFolder::read_press(const Field& entry) const {
  const auto value = [&](const char* key) { return entry[key] ? entry[key].json() : Json(); };
  const Variant variant = variant_of(entry);
  OrderedJson press{{"press", entry["press"].text()},
                    {"spec", variant.spec},
                    {"compression_ratio", value("compression_ratio")},
                    {"budget", value("budget")},
                    {"cache_dtype", variant.cache_dtype}};
  if (variant.earlier_quantizer) press["earlier_quantizer"] = true;
  press["settings"] = OrderedJson::object();
  for (const char* const key : {"plugins", "digests", "device", "threads", "kvpress", "unverified"}) {
    if (const Field setting = entry["settings"][key]) press["settings"][key] = setting.json();
  }
  return press;
}

void SweepFolder::resume(const Json& stored) {
  const std::string difference = sweep_difference(stored, Json::parse(dump(settings_)));
  if (!difference.empty()) refuse(difference);
  settings_["cache_dtype"] = Field(stored, folder_ / "settings.json")["cache_dtype"].text_or("auto");
  for (const Record& line : journal_->lines()) {
    const Field fields(line.fields, line.place);
    lines_[variant_of(fields)][fields["sample"].integer(0, std::ssize(samples_) - 1)] = line.fields;
  }
  if (!stored.contains("presses")) return keep_earlier(presses_without_list());
  std::vector<OrderedJson> earlier;
  for (const Field& entry : Field(stored, folder_ / "settings.json")["presses"].items())
    earlier.push_back(read_press(entry));
  keep_earlier(earlier);
}

/// results.jsonl names the presses of the last run that finished, and samples.jsonl has the specs of all.
std::vector<OrderedJson> SweepFolder::presses_without_list() const {
  std::map<Variant, std::vector<OrderedJson>> named;
  if (const std::filesystem::path file = folder_ / "results.jsonl"; is_regular_file(file)) {
    for (const Record& line : Journal::read(file)) {
      OrderedJson press = read_press(Field(line.fields, line.place));
      named[listed_variant(press)].push_back(std::move(press));
    }
  }
  std::vector<OrderedJson> presses;
  std::set listed{Variant::uncompressed()};
  for (const Record& line : journal_->lines()) {
    const Variant variant = variant_of(Field(line.fields, line.place));
    if (!listed.insert(variant).second) continue;
    if (!named.contains(variant)) {
      const Json press = press_from_spec(variant.spec, registry_);
      named[variant].push_back(read_press(Field(press, line.place)));
    }
    std::ranges::move(named[variant], std::back_inserter(presses));
  }
  for (OrderedJson& press : presses) press["settings"]["unverified"] = true;  // Such a folder has no digests either.
  return presses;
}

void SweepFolder::keep_earlier(const std::vector<OrderedJson>& earlier) {
  Json digests = Json::object();
  std::multimap<Variant, OrderedJson*> asked;
  for (OrderedJson& press : presses_) {
    digests.update(digests_of(press));
    asked.emplace(listed_variant(press), &press);
  }

  std::vector<OrderedJson> kept;
  for (const OrderedJson& press : earlier) {
    const int64_t stored = stored_samples(listed_variant(press));
    if (stored == 0) continue;  // So a plugin that failed at once may be mended.
    if (const std::string changed = changed_digests(digests_of(press), digests); !changed.empty()) refuse(changed);
    const auto [first, last] = asked.equal_range(listed_variant(press));
    if (first == last) kept.push_back(press);
    for (auto again = first; again != last; ++again) {
      if (const std::string other = replaced_asset(digests_of(press), digests_of(*again->second)); !other.empty())
        refuse(other);
      carry_over(press, *again->second, stored == std::ssize(samples_));
    }
  }
  presses_.insert(presses_.begin(), kept.begin(), kept.end());
}

Grade SweepFolder::grade_of(int64_t sample, const Json& line) const {
  const Field fields(line, folder_ / "samples.jsonl");
  return evaluator_.grade(samples_[sample], fields["text"].text(), fields["hit_token_limit"].flag_or(false));
}

OrderedJson SweepFolder::grade_fields(int64_t sample, const Grade& grade, const Json& line) const {
  OrderedJson fields{{"score", grade.score}, {"cut_off_thinking", grade.cut_off_thinking}};
  if (samples_[sample].is_text()) return fields;
  fields.update(
      {{"exact_match", grade.overlap.exact_match}, {"f1", grade.overlap.f1}, {"undecided", grade.is_undecided}});
  if (samples_[sample].problem) fields["extracted"] = grade.extracted;
  // Only the uncompressed model's own line comes before that is stored.
  const Variant reference = Variant::uncompressed();
  Json compared = has(reference, sample) ? lines_.at(reference).at(sample) : Json();
  if (line.contains("uncompressed_text")) compared = {{"text", line.at("uncompressed_text")}};
  const bool is_same = compared.is_null() || grade_of(sample, compared).answer == grade.answer;
  fields["same_answer"] = is_same ? 1.0 : 0.0;
  return fields;
}

/// A line that only lacks a measure gets it here, and stays in the file as it is.
void SweepFolder::grade_again() {
  if (samples_.front().is_text()) return;
  std::vector<OrderedJson> graded;
  bool changed = false;
  for (const Record& record : journal_->lines()) {
    const Field fields(record.fields, record.place);
    const int64_t sample = fields["sample"].integer(0);
    const Json grades = grade_fields(sample, grade_of(sample, record.fields), record.fields);
    for (const auto& [key, value] : grades.items()) changed = changed || record.fields.value(key, value) != value;
    Json& line = lines_[variant_of(fields)][sample];
    line = record.fields;
    line.update(grades);
    graded.emplace_back(line);
  }
  if (changed) journal_->replace(graded);
}

int64_t SweepFolder::stored_samples(const Variant& variant) const {
  return lines_.contains(variant) ? std::ssize(lines_.at(variant)) : 0;
}

bool SweepFolder::has(const Variant& variant, int64_t sample) const {
  return lines_.contains(variant) && lines_.at(variant).contains(sample);
}

void SweepFolder::add(const Variant& variant, int64_t sample, const Outcome& outcome) {
  if (has(variant, sample)) {
    const bool is_reference = variant == Variant::uncompressed();
    if (is_reference && lines_[variant][sample]["text"] != outcome.text) other_references_[sample] = outcome.text;
    return;
  }
  OrderedJson line{{"spec", variant.spec},
                   {"cache_dtype", variant.cache_dtype},
                   {"sample", sample},
                   {"task", samples_[sample].task},
                   {"text", outcome.text}};
  if (!samples_[sample].is_text()) line["hit_token_limit"] = outcome.hit_token_limit;
  // Another build or device may word an answer differently, which is no fault of this press.
  if (other_references_.contains(sample)) line["uncompressed_text"] = other_references_.at(sample);
  line.update(grade_fields(sample, outcome.grade, line));
  line.update({{"kl", outcome.kl},
               {"context_tokens", outcome.cache.tokens},
               {"cache_bytes", outcome.cache.bytes},
               {"measured_ratio", outcome.cache.compression_ratio()},
               {"compress_s", outcome.compress_seconds},
               {"decode_steps", outcome.decode_steps},
               {"decode_s", outcome.decode_seconds}});
  if (outcome.expected_kl) line["expected_kl"] = *outcome.expected_kl;
  journal_->append(line);
  lines_[variant][sample] = line;
}

OrderedJson SweepFolder::summary(const Variant& variant) const {
  std::map<int64_t, Json> lines = lines_.at(variant);
  const bool is_text = samples_.front().is_text();
  // The uncompressed model's answer may have been made again since a line was graded.
  for (auto& [sample, line] : lines) {
    if (!is_text)
      line["same_answer"] = grade_fields(sample, grade_of(sample, line), line).at("same_answer").get<double>();
  }
  return summarize({lines, folder_ / "samples.jsonl"}, lines_of(Variant::uncompressed()), samples_,
                   evaluator_.token_bytes());
}

std::vector<OrderedJson> SweepFolder::finished_presses() const {
  std::vector<OrderedJson> finished = presses_;
  std::erase_if(finished,
                [&](const OrderedJson& press) { return stored_samples(listed_variant(press)) < std::ssize(samples_); });
  return finished;
}

std::vector<OrderedJson> SweepFolder::results() const {
  const std::vector<OrderedJson> presses = finished_presses();
  std::vector<Contender> contenders;
  for (const OrderedJson& press : presses) {
    const Variant variant = listed_variant(press);
    contenders.push_back({.lines = lines_of(variant),
                          .identity = variant_name(variant) + (variant.earlier_quantizer ? " (old)" : ""),
                          .size_asked = size_asked(press),
                          .is_control = is_random_control(variant.spec)});
  }
  const std::vector<bool> are_best = best_trade_offs(contenders, samples_);
  std::vector<OrderedJson> results;
  for (const OrderedJson& press : presses) {
    OrderedJson& result = results.emplace_back(press);
    result.erase("settings");
    result.update(summary(listed_variant(press)));
    result["best_trade_off"] = static_cast<bool>(are_best[results.size() - 1]);
    result["settings"] = settings_;
    result["settings"]["cache_dtype"] = press.at("cache_dtype");
    result["settings"].update(press.at("settings"), /*merge_objects=*/true);
    if (!is_unverified(press)) continue;
    result["settings"].erase("digests");
    result["settings"]["unverified"] = true;
  }
  return results;
}

OrderedJson SweepFolder::uncompressed_result() const {
  const Variant variant = Variant::uncompressed();
  OrderedJson result{{"press", variant.spec},
                     {"compression_ratio", nullptr},
                     {"budget", nullptr},
                     {"cache_dtype", variant.cache_dtype}};
  result.update(summary(variant));
  return result;
}

std::vector<AnsweredSample> SweepFolder::answers() const {
  if (samples_.front().is_text()) return {};
  std::vector<std::pair<Variant, std::string>> methods{{Variant::uncompressed(), Variant::uncompressed().spec}};
  for (const OrderedJson& press : finished_presses())
    methods.emplace_back(listed_variant(press), Report::title_of(press));
  std::vector<AnsweredSample> answered;
  for (int64_t index = 0; index < std::ssize(samples_); ++index) {
    AnsweredSample& own = answered.emplace_back(samples_[index].for_page(index));
    for (const auto& [variant, title] : methods) {
      const Field line(lines_.at(variant).at(index), folder_ / "samples.jsonl");
      own.answers.push_back({.method = title,
                             .text = std::string(trim(line["text"].text())),
                             .extracted = line["extracted"].text_or(""),
                             .grade = line["score"].number(),
                             .is_undecided = line["undecided"].flag_or(false)});
    }
  }
  return answered;
}

std::vector<std::string> SweepFolder::warnings() const {
  std::vector<std::string> warnings;
  if (std::ranges::any_of(presses_, is_unverified)) warnings.push_back(unverified_warning(folder_));
  if (std::ranges::any_of(lines_, [](const auto& entry) { return entry.first.earlier_quantizer; })) {
    warnings.push_back(folder_.string() +
                       " has results of an earlier quantizer. They are marked as old and never mixed with new ones, so "
                       "a press that is asked for again is measured anew");
  }
  int64_t replies = 0;
  int64_t cut_off = 0;
  int64_t at_limit = 0;
  for (const auto& [variant, lines] : lines_) {
    if (lines.size() < samples_.size()) {
      const std::string_view advice =
          variant.earlier_quantizer ? "the earlier quantizer cannot finish it" : "give it as --press to finish it";
      warnings.push_back(fmt::format("{} has only {} of {} samples, and is left out; {}", variant_name(variant),
                                     lines.size(), samples_.size(), advice));
      continue;
    }
    replies += std::ssize(lines);
    for (const auto& entry : lines) {
      cut_off += entry.second.value("cut_off_thinking", false) ? 1 : 0;
      at_limit += entry.second.value("hit_token_limit", false) ? 1 : 0;
    }
  }
  if (cut_off > 0) {
    warnings.push_back(fmt::format(
        "{} of {} replies ended while the model was still thinking, and score 0; it may need more --max-new-tokens",
        cut_off, replies));
  } else if (at_limit > 0 && samples_.front().problem) {
    warnings.push_back(fmt::format(
        "{} of {} replies hit the token limit, and are wrong unless they had marked an answer; see --max-new-tokens",
        at_limit, replies));
  }
  return warnings;
}

}  // namespace kvpress::detail
