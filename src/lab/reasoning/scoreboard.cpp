#include "reasoning/scoreboard.hpp"

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "data/records.hpp"
#include "reasoning/score_report.hpp"
#include "store/run_settings.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {
namespace {

/// A grader's input, or what `score --json` printed.
bool is_own_output(const std::filesystem::path& file, const std::string& encoding) {
  const Json first = read_records(file, encoding).front().fields;
  const auto has = [&](const char* one, const char* other) { return first.contains(one) && first.contains(other); };
  const bool is_ifeval_input = has("prompt", "response") && first.contains("key") && first.size() == 3;
  return !first.contains("think") && (is_ifeval_input || has("question_id", "code_list") || has("graded", "accuracy"));
}

std::string response_of(const reasoning::Row& row, const Field& meta, bool is_student) {
  if (is_student) return split_reply(row.student_text, PromptThinking::closed).answer;
  if (row.teacher_text.empty() && had_think_tags(row, meta) == false) return row.think;
  // Other tools keep the thinking in teacher_text.
  return meta["format_version"] ? row.teacher_text : split_reply(row.teacher_text, PromptThinking::unmentioned).answer;
}

/// The files of all ranks count as one data set.
Json data_name(const Field& data) {
  if (!data.is_list()) return data.is_text() ? Json(split_rank_path(data.text()).first) : Json();
  std::set<std::string> names;
  for (const Field& file : data.items()) names.insert(split_rank_path(as_text(file.json())).first);
  return fmt::to_string(fmt::join(names, ","));
}

Json object_or_empty(const Field& field) { return field.is_object() ? field.json() : Json::object(); }

/// Gives each group those of its `traits` on which the groups of its `kind` do not all agree.
void distinguish(std::vector<ScoreGroup>& groups, const auto& kind, const auto& traits) {
  std::map<std::string, std::vector<ScoreGroup*>> kinds;
  for (ScoreGroup& group : groups) kinds[kind(group)].push_back(&group);
  for (const auto& [name, peers] : kinds) {
    std::map<std::pair<std::string, std::string>, size_t> holders;
    for (const ScoreGroup* const group : peers) {
      const Json own = traits(*group);
      for (const auto& trait : own.items()) ++holders[{trait.key(), trait.value().dump()}];
    }
    for (ScoreGroup* const group : peers) {
      const Json own = traits(*group);
      for (const auto& trait : own.items()) {
        if (holders[{trait.key(), trait.value().dump()}] < peers.size())
          group->distinction[trait.key()] = trait.value();
      }
    }
  }
}

/// By their flags where those differ, and else by the contents of their files.
void distinguish(std::vector<ScoreGroup>& groups) {
  const auto role = [](const ScoreGroup& group) { return fmt::format("{} {}", group.mode, group.is_student); };
  distinguish(groups, role, [](const ScoreGroup& group) {
    Json flags = deciding_flags(group.settings);
    for (const char* const shown : {"role", "method", "mem_len", "press", "compress_prompt_kv"}) flags.erase(shown);
    if (!group.model.empty()) flags["model"] = group.model;
    if (const Json data = data_name(Field(group.settings, "settings")["data"]); !data.is_null()) flags["data"] = data;
    return flags;
  });
  const auto look = [&](const ScoreGroup& group) {
    return fmt::format("{} {} {} {}", role(group), group.method, group.mem_len, group.label());
  };
  distinguish(groups, look, [](const ScoreGroup& group) {
    Json contents = object_or_empty(Field(group.settings, "settings")["digests"]);
    if (group.settings.contains("press")) contents["press"] = group.settings.at("press");
    return contents;
  });
}

class Grouping {
 public:
  explicit Grouping(std::span<const std::filesystem::path> files) : no_rows_(files) {}

  /// Takes note of the run that wrote a row, before any row is added.
  void survey(const std::string& output, const Field& meta) {
    const Json settings = object_or_empty(meta["settings"]);
    if (settings.contains("digests")) runs_.try_emplace(run_key(output, settings), settings);
  }

  /// False if the row was added before.
  bool add(const std::string& output, reasoning::Row row, const Field& meta) {
    ScoreGroup wanted = describe(output, row, meta);
    const Key key{wanted.mode, wanted.is_student, wanted.mem_len, wanted.method, identity(wanted)};
    auto& [group, seen] = groups_.try_emplace(key, Entry{std::move(wanted)}).first->second;
    if (meta["row"] && !seen.emplace(meta["row"].json().dump(), row.input + row.think).second) return false;

    group.coverage.add(meta);
    group.unanswered += was_skipped(meta) ? 1 : 0;
    group.unverified += is_unverified_row(meta) ? 1 : 0;
    group.hit_token_limit += meta["finish_reason"].is_text() && meta["finish_reason"].text() == "length" ? 1 : 0;
    group.kept_per_head += meta["kept_per_head"] ? meta["kept_per_head"].number() : 0;
    group.cache_bytes += meta["cache_bytes"] ? meta["cache_bytes"].number() : 0;
    std::string response = response_of(row, meta, group.is_student);
    group.responses.emplace_back(std::move(row), std::move(response));
    return true;
  }

  std::vector<ScoreGroup> finish() {
    std::vector<ScoreGroup> groups;
    for (auto& [key, entry] : groups_) {
      ScoreGroup& group = groups.emplace_back(std::move(entry.group));
      const auto answered = static_cast<double>(std::max<int64_t>(std::ssize(group.responses) - group.unanswered, 1));
      group.kept_per_head /= answered;
      group.cache_bytes /= answered;
      std::vector<reasoning::Row*> rows;
      for (auto& [row, response] : group.responses) rows.push_back(&row);
      group.doubts = settle_stored_references(rows);
    }
    distinguish(groups);
    return groups;
  }

 private:
  using Key = std::tuple<std::string, bool, int64_t, std::string, std::string>;
  struct Entry {
    ScoreGroup group;
    std::set<std::pair<std::string, std::string>> seen;
  };

  static std::string run_key(const std::string& output, const Json& settings) {
    Json flags = deciding_flags(settings);
    for (const char* const place : {"model", "chat_template"}) flags.erase(place);
    return output + flags.dump();
  }

  static std::string identity(const ScoreGroup& group) {
    const Field settings(group.settings, "settings");
    const Json model = settings["digests"] ? settings["digests"].json() : Json(group.model);
    return Json::array({deciding_flags(group.settings), model, data_name(settings["data"])}).dump();
  }

  /// A run that was resumed is still one run, though its paths may be spelt anew and its first rows lack digests.
  Json settings_of(const std::string& output, const Field& meta) const {
    Json own = object_or_empty(meta["settings"]);
    const auto run = runs_.find(run_key(output, own));
    if (run == runs_.end()) return own;
    const bool is_same = own.contains("digests") ? changed_digests(own.at("digests"), run->second.at("digests")).empty()
                                                 : own.value("model", Json()) == run->second.value("model", Json());
    return is_same ? run->second : own;
  }

  ScoreGroup describe(const std::string& output, const reasoning::Row& row, const Field& meta) const {
    ScoreGroup group{.coverage = no_rows_, .mode = row.mode, .settings = settings_of(output, meta)};
    const Field settings = meta["settings"] ? Field(group.settings, row.place) : meta;
    group.is_student = meta["role"] ? meta["role"].text() == "student" : meta["method"] || !row.student_text.empty();
    group.method = group.is_student ? meta["method"].text_or("student") : "teacher";
    if (!group.is_student && settings["press"].text_or("none") != "none")
      group.method += " under " + settings["press"].text();
    if (settings["compress_prompt_kv"].flag_or(false)) group.method += ScoreGroup::with_prompt;
    group.mem_len = meta["mem_len"] ? meta["mem_len"].integer(0) : 0;
    group.model = settings["model"].text_or("");
    return group;
  }

  RankCoverage no_rows_;
  std::map<std::string, Json> runs_;
  std::map<Key, Entry> groups_;
};

/// The last fenced block, or nothing.
std::string code_in(const std::string& response) {
  const size_t end = response.rfind("```");
  const size_t fence = end == 0 || end == std::string::npos ? std::string::npos : response.rfind("```", end - 1);
  const size_t start = fence == std::string::npos ? fence : response.find('\n', fence);
  return start < end ? response.substr(start + 1, end - start - 1) : "";
}

}  // namespace

std::string ScoreGroup::label() const {
  std::vector<std::string> parts;
  for (const auto& trait : distinction.items()) parts.push_back(trait.key() + "=" + as_text(trait.value()));
  return fmt::to_string(fmt::join(parts, " "));
}

Scoreboard read_scoreboard(std::span<const std::filesystem::path> files, const std::string& mode,
                           const std::string& encoding) {
  struct Source {
    std::string output;
    reasoning::Row row;
    Json meta;
  };
  Scoreboard board;
  std::vector<Source> sources;
  for (const std::filesystem::path& file : files) {
    if (std::error_code error; files.size() > 1 && is_regular_file(file, error) && is_empty(file, error)) continue;
    try {
      for (reasoning::Row& row : reasoning::read_traces({&file, 1}, mode, encoding)) {
        Json meta = Json::parse(row.meta);
        // The reader numbers rows anew if one comes twice, as it does in a sweep.
        if (meta.value("row", Json()).is_number_unsigned()) row.index = meta.at("row").get<int64_t>();
        sources.push_back({split_rank_path(file).first, std::move(row), std::move(meta)});
      }
    } catch (const InputError&) {
      std::error_code error;
      if (!is_regular_file(file, error) || !(is_score_report(file) || is_own_output(file, encoding))) throw;
      board.own_outputs.push_back(file);
    }
  }
  if (sources.empty()) fail("the files have no rows of a teacher or a student");

  Grouping grouping(files);
  for (const Source& source : sources) grouping.survey(source.output, Field(source.meta, source.row.place));
  for (Source& source : sources) {
    const Field meta(source.meta, source.row.place);
    if (!grouping.add(source.output, std::move(source.row), meta)) board.has_repeats = true;
  }
  board.groups = grouping.finish();
  return board;
}

std::optional<GraderInput> grader_input(const ScoreGroup& group) {
  const auto id = [](const reasoning::Row& row, const char* key) {
    return Json::parse(row.input).value(key, Json(row.index));
  };
  if (group.mode == "ifeval") {
    std::string lines;
    for (const auto& [row, response] : group.responses)
      lines += dump({{"key", id(row, "key")}, {"prompt", row.prompt}, {"response", response}}) + "\n";
    return GraderInput{lines, ".responses.jsonl"};
  }
  if (group.mode != "livecodebench") return std::nullopt;
  OrderedJson programs = OrderedJson::array();
  for (const auto& [row, response] : group.responses)
    programs.push_back(
        {{"question_id", id(row, "question_id")}, {"code_list", OrderedJson::array({code_in(response)})}});
  return GraderInput{dump(programs, 1) + "\n", ".responses.json"};
}

}  // namespace kvpress::detail
