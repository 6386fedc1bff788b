#include "store/upgrade.hpp"

#include <set>

#include "data/choices.hpp"
#include "data/decimal_marks.hpp"
#include "ops/type_names.hpp"
#include "store/journal.hpp"
#include "store/store.hpp"
#include "store/stored_specs.hpp"

namespace kvpress::detail {
namespace {

std::string option_of(const SpecNode& press, std::string_view key) {
  const auto option = std::ranges::find(press.items, key, &SpecNode::key);
  return option == press.items.end() ? "" : option->text;
}

/// The built-in presses that could take an asset from the hub while results had no digests of those.
bool reads_assets(const SpecNode& press) {
  constexpr std::array by_default{"kvzap", "qfilter", "expected_attention_stats", "restorekv"};
  constexpr std::array by_name{"duo_attention", "fastkvzip", "lukv", "triattention", "proactive"};
  const bool names_one = !(option_of(press, "path") + option_of(press, "prototype_path")).empty() &&
                         option_of(press, "on_the_fly_scoring") != "true";
  return std::ranges::count(by_default, press.text) > 0 || (std::ranges::count(by_name, press.text) > 0 && names_one);
}

bool is_undigested_scorer(const SpecNode& press) {
  const std::string inputs = option_of(press, "inputs");
  return option_of(press, "code").size() == 8 && (inputs.empty() || inputs.starts_with("unknown"));
}

bool is_quantized(const std::string& cache_type) { return cache_type != "auto" && !float_type_named(cache_type); }

/// A line or a press without a type was stored when a folder had only one, and before rounding was calibrated.
void add_cache_type(Json& entry, const std::string& place, const Json& settings) {
  const Field fields(entry, place);
  if (fields["cache_dtype"]) return;
  entry["cache_dtype"] = fields["spec"].text() == "uncompressed" ? Json("auto") : settings.at("cache_dtype");
  if (is_quantized(fields["cache_dtype"].text())) entry["earlier_quantizer"] = true;
}

/// results.jsonl names the presses of the last run that finished, and the lines have the specs of all.
Json presses_without_list(const std::filesystem::path& folder, const Json& settings, std::span<const Record> lines,
                          const Registry& registry) {
  std::map<Json, std::vector<Json>> named;
  if (const std::filesystem::path file = folder / "results.jsonl"; is_regular_file(file)) {
    for (Record& result : Journal::read(file)) {
      add_cache_type(result.fields, result.place, settings);
      named[variant_of(result.fields)].push_back(result.fields);
    }
  }
  Json presses = Json::array();
  std::set<Json> listed;
  for (const Record& line : lines) {
    const Json variant = variant_of(line.fields);
    if (variant.at("spec") == "uncompressed" || !listed.insert(variant).second) continue;
    if (!named.contains(variant)) {
      const TypedSpec typed = as_typed(Field(line.fields, line.place)["spec"].text(), registry);
      Json& press = named[variant].emplace_back(variant);
      press["press"] = typed.press;
      if (typed.compression_ratio) press["compression_ratio"] = *typed.compression_ratio;
      if (typed.budget) press["budget"] = *typed.budget;
    }
    std::ranges::move(named[variant], std::back_inserter(presses));
  }
  for (Json& press : presses) press["settings"]["unverified"] = true;  // Such a folder has no digests either.
  return presses;
}

}  // namespace

bool lacks_digests(const std::string& spec, const Json& digests) {
  const auto is_asset = [](const auto& entry) { return entry.key().starts_with("asset "); };
  const auto entries = digests.items();
  const bool has_assets = std::any_of(entries.begin(), entries.end(), is_asset);
  const SpecNode root = parse_spec(spec);
  return std::ranges::any_of(nodes_of(root), [&](const SpecNode* node) {
    return node->kind == SpecNode::call && (is_undigested_scorer(*node) || (!has_assets && reads_assets(*node)));
  });
}

bool has_revised_press(const std::string& spec) {
  const SpecNode root = parse_spec(spec);
  return std::ranges::any_of(nodes_of(root), [](const SpecNode* node) {
    return node->kind == SpecNode::call && (node->text == "auto" || node->text == "attention_matching");
  });
}

Json read_sweep_settings(const std::filesystem::path& folder) {
  Json settings = read_json(folder / "settings.json");
  const Field fields(settings, folder / "settings.json");
  settings["cache_dtype"] = fields["cache_dtype"].text_or("auto");
  if (!settings.contains("distractors") && fields["data"].text_or("").empty()) settings["distractors"] = 0;
  if (fields["presses"]) return settings;
  // A folder without that list has LibTorch's name for the type, and counts the samples of all tasks together.
  for (const NamedType& type : named_types) {
    if (type.float_type && fields["dtype"].text() == c10::toString(*type.float_type)) settings["dtype"] = type.name;
  }
  settings["samples"] = fields["samples"].integer(0) / std::max<int64_t>(std::ssize(fields["tasks"].items()), 1);
  return settings;
}

void upgrade_sweep(const std::filesystem::path& folder, Json& settings, std::span<Record> lines,
                   const Registry& registry) {
  for (Record& line : lines) add_cache_type(line.fields, line.place, settings);
  if (!settings["presses"].is_array()) settings["presses"] = presses_without_list(folder, settings, lines, registry);
  for (Json& press : settings["presses"]) add_cache_type(press, folder / "settings.json", settings);
}

void upgrade_row(Record& row) {
  const Field fields(row.fields, row.place);
  const Field meta = fields["meta"];
  Json& added = row.fields["meta"];
  if (meta["think_tags"] && !meta["thinking"]) {
    // Without `thinking`, a teacher's think_tags only says that the vocabulary has the tokens.
    const bool never_closed = meta["truncated"].flag_or(false) && meta["finish_reason"].text_or("") == "stop";
    const bool has_answer = !fields["teacher_text"].text_or("").empty();
    added["think_tags"] = has_answer || (meta["think_tags"].flag_or(false) && !never_closed);
  }
  if (!meta["format_version"] || !meta["settings"].is_object()) return;
  const Field digests = meta["settings"]["digests"];
  added["unverified"] = !digests || lacks_digests(meta["settings"]["press"].text_or("none"), digests.json());
  added["earlier_quantizer"] = !digests && is_quantized(meta["settings"]["cache_dtype"].text_or("auto"));
}

Json upgraded_input(Json stored, const Json& wanted) {
  for (const char* const key : {"task", answer_form_field}) {
    if (wanted.contains(key)) stored.emplace(key, wanted.at(key));
  }
  const Json as_written = wanted.value(as_written_field, Json::object());
  for (const auto& [key, cell] : as_written.items()) {
    if (as_text(stored.value(key, Json(""))) == as_text(cell)) stored[key] = wanted.value(key, Json());
  }
  return stored;
}

std::vector<std::string> earlier_answers(const Record& input, const std::string& answer) {
  std::vector<std::string> earlier;
  if (input.find({"answers"})) earlier.emplace_back(R"("")");
  const Json as_written = input.fields.value(as_written_field, Json::object());
  for (const auto& [key, cell] : as_written.items()) {
    if (input.fields.value(key, Json()).dump() == answer) earlier.push_back(cell.dump());
  }
  return earlier;
}

}  // namespace kvpress::detail
