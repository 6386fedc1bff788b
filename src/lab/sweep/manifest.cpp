#include "sweep/manifest.hpp"

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "store/run_settings.hpp"
#include "store/store.hpp"
#include "store/upgrade.hpp"
#include "sweep/tasks.hpp"

namespace kvpress::detail {
namespace {

/// The settings that choose the samples. Only the samples' digest decides, so these serve to explain a difference.
constexpr std::array sample_settings{"tasks",       "context_tokens", "samples",   "max_new_tokens",
                                     "distractors", "haystack",       "plain_rows"};

void refuse_difference(const std::filesystem::path& folder, const std::string& difference) {
  if (difference.empty()) return;
  fail("{} was made under other settings: {}. Choose another folder, or remove it", folder.string(), difference);
}

/// The stored samples must be the first of this run's.
std::string samples_difference(const Field& stored, const Json& wanted, std::span<const Sample> samples,
                               std::string_view text) {
  const int64_t count = stored["samples"].integer(0) * std::max<int64_t>(std::ssize(stored["tasks"].items()), 1);
  const std::span<const Sample> first = samples.first(std::min(count, std::ssize(samples)));
  for (const auto references : {&Sample::answers, &Sample::written_answers}) {
    if (stored["samples_digest"].text_or("") == samples_digest(first, text, references)) return "";
  }
  for (const char* const key : sample_settings) {
    if (stored.json().contains(key) && stored.json().at(key) != wanted.at(key))
      return was_and_is(key, stored.json(), wanted);
  }
  return "the samples are not the same: their text, their references or their max_new_tokens changed";
}

/// Those that may not change as a folder grows.
Json fixed_settings(Json settings) {
  for (const char* const key : sample_settings) settings.erase(key);
  for (const char* const key : {"samples_digest", "presses", "cache_dtype", "grown_from"}) settings.erase(key);
  return settings;
}

Variant read_variant(const Field& entry) {
  Variant variant{.press = entry["press"].text()};
  std::tie(variant.spec, variant.cache_dtype, variant.earlier_quantizer, variant.revision) = Variant::key_in(entry);
  if (entry["compression_ratio"]) variant.compression_ratio = entry["compression_ratio"].number();
  if (entry["budget"]) variant.budget = entry["budget"].integer(0);
  for (const char* const key : {"plugins", "digests", "device", "threads", "kvpress", "unverified"}) {
    if (const Field setting = entry["settings"][key]) variant.settings[key] = setting.json();
  }
  return variant;
}

Json digests_of(const Variant& variant) { return variant.settings.value("digests", OrderedJson::object()); }

/// For a press that is asked for again. One that is finished was made by the program and on the machine of its own run.
void carry_over(const Variant& earlier, Variant& asked, bool is_finished) {
  Json both = digests_of(earlier);
  both.update(digests_of(asked));
  if (earlier.is_unverified() || both.size() > digests_of(earlier).size()) asked.settings["unverified"] = true;
  if (!is_finished) return;
  for (const char* const key : {"device", "threads", "kvpress"}) {
    asked.settings.erase(key);
    if (earlier.settings.contains(key)) asked.settings[key] = earlier.settings.at(key);
  }
}

}  // namespace

Variant::Key Variant::key_in(const Field& entry) {
  return {entry["spec"].text(), entry["cache_dtype"].text(), entry["earlier_quantizer"].flag_or(false),
          entry["revision"] ? entry["revision"].integer(0) : 0};
}

bool Variant::is_of_earlier_method() const { return revision == 0 && has_revised_press(spec); }

bool Variant::is_unverified() const {
  return settings.contains("unverified") || lacks_digests(spec, digests_of(*this));
}

OrderedJson Variant::json() const {
  OrderedJson fields{{"press", press},
                     {"spec", spec},
                     {"compression_ratio", compression_ratio ? Json(*compression_ratio) : Json()},
                     {"budget", budget ? Json(*budget) : Json()},
                     {"cache_dtype", cache_dtype}};
  if (revision > 0) fields["revision"] = revision;
  if (earlier_quantizer) fields["earlier_quantizer"] = true;
  return fields;
}

void Manifest::resume(const std::filesystem::path& folder, const Json& stored, std::span<const Sample> samples,
                      std::string_view text) {
  const Field fields(stored, folder / "settings.json");
  const Json wanted = as_stored(settings);
  refuse_difference(folder, settings_difference(fixed_settings(stored), fixed_settings(wanted)));
  refuse_difference(folder, samples_difference(fields, wanted, samples, text));
  settings["cache_dtype"] = fields["cache_dtype"].text();  // A line that names no type has this one.
}

void Manifest::keep_earlier(const std::filesystem::path& folder, const Json& stored, size_t samples,
                            const std::function<size_t(const Variant&)>& count) {
  Json digests = Json::object();
  for (const Variant& asked : variants) digests.update(digests_of(asked));
  std::vector<Variant> kept;
  for (const Field& entry : Field(stored, folder / "settings.json")["presses"].items()) {
    const Variant earlier = read_variant(entry);
    if (count(earlier) == 0) continue;  // So a plugin that failed at once may be mended.
    refuse_difference(folder, changed_digests(digests_of(earlier), digests));
    if (std::ranges::count(variants, earlier.key(), &Variant::key) == 0) kept.push_back(earlier);
    for (Variant& asked : variants) {
      if (asked.key() != earlier.key()) continue;
      refuse_difference(folder, replaced_asset(digests_of(earlier), digests_of(asked)));
      carry_over(earlier, asked, count(earlier) == samples);
    }
  }
  variants.insert(variants.begin(), kept.begin(), kept.end());
}

OrderedJson Manifest::json() const {
  OrderedJson all = settings;
  for (const Variant& variant : variants) all["presses"].emplace_back(variant.json())["settings"] = variant.settings;
  return all;
}

std::string samples_digest(std::span<const Sample> samples, std::string_view text,
                           std::vector<std::string> Sample::* references) {
  uint64_t state = digest(0, text);
  for (const Sample& sample : samples) {
    const std::vector<std::string>& answers = (sample.*references).empty() ? sample.answers : sample.*references;
    state = digest(state, dump({*sample.context, sample.question, sample.answer_prefix, answers, sample.task,
                                sample.max_new_tokens}));
  }
  return fmt::format("{:016x}", state);
}

void take_stored_choices(const std::filesystem::path& folder, RunSetup& setup, SampleSource& source,
                         const Notify& note) {
  const std::filesystem::path file = folder / "settings.json";
  if (!is_regular_file(file) || !Store::has_lines(folder / "samples", Store::Layout::merged)) return;
  const Json settings = read_sweep_settings(folder);
  const Field stored(settings, file);
  setup.resume(settings, folder);
  source.resumes = true;
  if (const Field counts = stored["grown_from"]) {
    for (const Field& count : counts.items()) source.earlier_counts.push_back(count.integer(1));
  }
  source.earlier_counts.push_back(stored["samples"].integer(0));
  source.plain_rows = source.plain_rows || stored["plain_rows"].flag_or(true);
  if (source.data.empty() && !source.distractors) {
    source.distractors = stored["distractors"] ? stored["distractors"].integer(0, TaskOptions::most_distractors) : 0;
    if (source.distractors == 0) note(folder.string() + " was made without distractors, and goes on so");
  }
}

}  // namespace kvpress::detail
