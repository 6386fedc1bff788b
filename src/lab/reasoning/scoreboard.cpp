#include <fmt/ranges.h>

#include <set>

#include "core/fail.hpp"
#include "reasoning/scores.hpp"
#include "store/run_settings.hpp"

namespace kvpress::detail {
namespace {

/// The rows of each file, with its stem.
using Outputs = std::vector<std::pair<std::string, std::vector<StoredRow>>>;

/// The files of all ranks count as one data set.
Json data_name(const Json& settings) {
  const Field data = Field(settings, "settings")["data"];
  if (!data.is_list()) return data.is_text() ? Json(split_rank_path(data.text()).first) : Json();
  std::set<std::string> names;
  for (const Field& file : data.items()) names.insert(split_rank_path(as_text(file.json())).first);
  return fmt::to_string(fmt::join(names, ","));
}

/// A run that was resumed is still one run, though its paths may be spelt anew and its first rows lack digests. So its
/// rows get the settings of the first that has digests.
void unite_resumed_runs(Outputs& outputs) {
  std::map<Json, std::vector<Json*>> runs;
  for (auto& [stem, rows] : outputs) {
    for (StoredRow& row : rows) {
      Json flags = deciding_flags(row.settings);
      for (const char* const place : {"model", "chat_template"}) flags.erase(place);
      runs[Json::array({stem, flags})].push_back(&row.settings);
    }
  }
  for (const auto& [key, run] : runs) {
    const auto digested = std::ranges::find_if(run, [](const Json* own) { return own->contains("digests"); });
    if (digested == run.end()) continue;
    const Json first = **digested;
    for (Json* const own : run) {
      const bool is_same = own->contains("digests") ? changed_digests(own->at("digests"), first.at("digests")).empty()
                                                    : own->value("model", Json()) == first.value("model", Json());
      if (is_same) *own = first;
    }
  }
}

/// The line that a row belongs to, still without rows.
Score score_for(const StoredRow& row) {
  const Field settings(row.settings, row.place);
  Score score{.mode = row.mode, .is_student = is_students(row), .mem_len = row.meta.mem_len, .settings = row.settings};
  score.method = !score.is_student ? "teacher" : row.meta.method.empty() ? "student" : row.meta.method;
  if (!score.is_student && settings["press"].text_or("none") != "none")
    score.method += " under " + settings["press"].text();
  if (settings["compress_prompt_kv"].flag_or(false)) score.method += Score::with_prompt;
  return score;
}

std::vector<Score> grouped(Outputs& outputs, const Notify& warn) {
  using Key = std::tuple<std::string, bool, int64_t, std::string, std::string>;
  std::map<Key, Score> by_key;
  std::set<std::tuple<const Score*, Json, std::string>> seen;
  for (auto& [stem, rows] : outputs) {
    for (StoredRow& row : rows) {
      const Score wanted = score_for(row);
      const Json model = row.settings.value("digests", Json(wanted.model()));
      const std::string run = Json::array({deciding_flags(row.settings), model, data_name(row.settings)}).dump();
      Score& score = by_key.try_emplace({wanted.mode, wanted.is_student, wanted.mem_len, wanted.method, run}, wanted)
                         .first->second;
      if (row.number.is_null() || seen.emplace(&score, row.number, row.input + row.think).second) {
        score.rows.push_back(std::move(row));
      } else {
        warn("some rows are given twice, and count once");
      }
    }
  }
  std::vector<Score> scores;
  for (auto& [key, score] : by_key) scores.push_back(std::move(score));
  return scores;
}

/// Gives each line those of its `traits` on which the lines of its `kind` do not all agree.
void distinguish(std::vector<Score>& scores, const auto& kind, const auto& traits) {
  std::map<std::string, std::vector<std::pair<Score*, Json>>> kinds;
  for (Score& score : scores) kinds[kind(score)].emplace_back(&score, traits(score));
  for (const auto& [name, peers] : kinds) {
    for (const auto& [score, own] : peers) {
      for (const auto& trait : own.items()) {
        const auto differs = [&](const auto& peer) { return peer.second.value(trait.key(), Json()) != trait.value(); };
        if (std::ranges::any_of(peers, differs)) score->distinction[trait.key()] = trait.value();
      }
    }
  }
}

/// By their flags where those differ, and else by the contents of their files.
void distinguish(std::vector<Score>& scores) {
  const auto role = [](const Score& score) { return fmt::format("{} {}", score.mode, score.is_student); };
  distinguish(scores, role, [](const Score& score) {
    Json flags = deciding_flags(score.settings);
    for (const char* const shown : {"role", "method", "mem_len", "press", "compress_prompt_kv"}) flags.erase(shown);
    if (!score.model().empty()) flags["model"] = score.model();
    if (const Json data = data_name(score.settings); !data.is_null()) flags["data"] = data;
    return flags;
  });
  const auto look = [&](const Score& score) {
    return fmt::format("{} {} {} {}", role(score), score.method, score.mem_len, score.label());
  };
  distinguish(scores, look, [](const Score& score) {
    const Field digests = Field(score.settings, "settings")["digests"];
    Json contents = digests.is_object() ? digests.json() : Json::object();
    if (score.settings.contains("press")) contents["press"] = score.settings.at("press");
    return contents;
  });
}

}  // namespace

std::string Score::label() const {
  std::vector<std::string> parts;
  for (const auto& trait : distinction.items()) parts.push_back(trait.key() + "=" + as_text(trait.value()));
  return fmt::to_string(fmt::join(parts, " "));
}

Scoreboard read_scoreboard(std::vector<std::filesystem::path> files, const std::string& mode,
                           const std::string& encoding, const Notify& note, const Notify& warn) {
  Scoreboard board{.files = std::move(files)};
  Outputs outputs;
  for (const std::filesystem::path& file : board.files) {
    try {
      if (!is_empty_among(file, board.files.size()))
        outputs.emplace_back(split_rank_path(file).first, read_rows({&file, 1}, mode, encoding));
      board.inputs.add(file.string());
    } catch (const InputError&) {
      if (!is_score_output(file, encoding)) throw;
      note("skipped " + file.string() + ", which score wrote");
    }
  }
  if (outputs.empty()) fail("the files have no rows of a teacher or a student");
  for (auto& [stem, rows] : outputs) {
    for (StoredRow& row : rows) {
      // The reader numbers rows anew if one comes twice, as it does in a sweep.
      if (row.number.is_number_unsigned()) row.index = row.number.get<int64_t>();
    }
  }
  unite_resumed_runs(outputs);
  board.scores = grouped(outputs, warn);
  distinguish(board.scores);
  return board;
}

}  // namespace kvpress::detail
