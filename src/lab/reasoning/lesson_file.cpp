#include "reasoning/lesson_file.hpp"

#include <set>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "data/choices.hpp"
#include "data/decimal_marks.hpp"
#include "reasoning/meta.hpp"
#include "store/run_settings.hpp"

namespace kvpress::detail {
namespace {

using reasoning::Row;

/// Of all that a row's result depends on, which its own results must not change.
std::string source_digest(const Row& row, const std::string& answer) {
  uint64_t state = 0;
  for (const std::string* const part : {&row.prompt, &answer, &row.think}) state = digest(state, *part);
  return fmt::format("{:016x}", state);
}

/// The first field of the data that differs. Any may be part of the reference, as MedCalc's limits are.
std::string changed_field(const Json& stored, const Json& wanted) {
  if (!stored.is_object() || !wanted.is_object()) return "";
  const auto text = [](const Json& fields, const std::string& key) {
    return fields.contains(key) && !fields.at(key).is_null() ? as_text(fields.at(key)) : "";
  };
  const Json as_written = wanted.value(as_written_field, Json::object());
  for (const Json* const fields : {&stored, &wanted}) {
    for (const auto& field : fields->items()) {
      const std::string& key = field.key();
      if (key == as_written_field) continue;
      // kvpress 0.1 stored each cell as it was written, and nothing that only the file's path or other rows tell.
      if ((key == "task" || key == answer_form_field) && !stored.contains(key)) continue;
      if (as_written.contains(key) && text(stored, key) == text(as_written, key)) continue;
      if (text(stored, key) != text(wanted, key)) return key;
    }
  }
  return "";
}

/// Whether `stored` is what kvpress 0.1 took from these fields: a cell as it was written, and nothing from `answers`.
bool is_first_reading(const Json& stored, const Row& row, const Json& input) {
  if (stored.is_string() && as_text(stored).empty())
    return static_cast<bool>(Record{input, row.place}.find({"answers"}));
  const Json* const cell = cell_written_as(input, stored);
  return cell != nullptr && cell->dump() == row.answer;
}

/// Why a stored line does not belong to `row`. Empty if it does.
std::string row_difference(const Field& line, const Row& row) {
  const Field meta = line["meta"];
  const Json input = parse_json(row.input, row.place);
  const std::string field = changed_field(meta["input"] ? meta["input"].json() : Json(), input);
  if (!field.empty()) return fmt::format("its field {:?} changed", field);
  if (meta["mode"].text_or("") != row.mode)
    return fmt::format("its mode was {}, and is now {}", meta["mode"].text_or(""), row.mode);
  const std::string& stored = meta["source_digest"].text();
  if (stored == source_digest(row, row.answer)) return "";
  const Json answer = line.json().value("answer", Json());
  if (is_first_reading(answer, row, input) && stored == source_digest(row, answer.dump())) return "";
  return meta["prompt"].text_or("") != row.prompt ? "its prompt changed" : "its trace or its reference changed";
}

}  // namespace

/// A method that has no use for mem_len has 0 among several, but recorded the flag if it first ran alone.
void LessonFile::keep_unused_mem_len(const Field& meta) {
  if (settings_.size() == 1 || !meta["method"] || !meta["mem_len"]) return;
  for (Json& own : settings_) {
    if (own.at("mem_len") == 0 && own.at("method") == meta["method"].json())
      own["mem_len"] = meta["mem_len"].integer(0);
  }
}

std::optional<size_t> LessonFile::method_of(const Field& meta) const {
  if (settings_.size() == 1) return 0;  // Comparing the settings then names any difference.
  for (size_t method = 0; method < settings_.size(); ++method) {
    const auto is_same = [&](const char* key) { return meta[key] && meta[key].json() == settings_[method].at(key); };
    if (is_same("method") && is_same("mem_len")) return method;
  }
  return std::nullopt;
}

std::string LessonFile::difference(const Field& line, const RowsByIndex& rows) const {
  const Field meta = line["meta"];
  const std::optional<size_t> method = method_of(meta);
  if (!method && !meta["method"]) return "it is not a student's";
  if (!method) {
    return fmt::format("it has {} at mem_len {}, which this run does not name", meta["method"].text(),
                       meta["mem_len"] ? meta["mem_len"].integer(0) : 0);
  }
  std::string setting = settings_difference(meta["settings"] ? meta["settings"].json() : Json(), settings_[*method]);
  if (!setting.empty()) return setting;
  if (meta["world_size"].integer(1) != rank_.world_size)
    return fmt::format("the world size was {}, and is now {}", meta["world_size"].integer(1), rank_.world_size);
  const int64_t index = meta["row"].integer(0);
  const std::string change = rows.contains(index) ? row_difference(line, *rows.at(index)) : "it is gone";
  return change.empty() ? "" : fmt::format("row {} of the data is not the same: {}", index, change);
}

std::pair<int64_t, size_t> LessonFile::check(const Record& record, const RowsByIndex& rows) {
  const Field line(record.fields, record.place);
  keep_unused_mem_len(line["meta"]);
  if (const std::string reason = difference(line, rows); !reason.empty())
    fail("{} was made under other settings: {}. Choose another output, or remove it", record.place, reason);
  return {line["meta"]["row"].integer(0), method_of(line["meta"]).value_or(0)};
}

LessonFile::LessonFile(const std::filesystem::path& out, const reasoning::Rank& rank, std::vector<Json> settings,
                       std::span<const Row> rows)
    : path_(rank_path(out, rank.rank)), rank_(rank), settings_(std::move(settings)) {
  if (rank.rank < 0 || rank.rank >= rank.world_size)
    fail("rank {} is outside a world of size {}", rank.rank, rank.world_size);
  RowsByIndex by_index;
  for (const Row& row : rows) {
    by_index[row.index] = &row;
    digests_[row.index] = source_digest(row, row.answer);
  }
  // Rank 0 is in every run, and the next rank's file would be left over from a larger one.
  for (const int64_t other : {int64_t{0}, rank.world_size}) {
    if (other == rank.rank || !is_regular_file(rank_path(out, other))) continue;
    for (const Record& line : Journal::read(rank_path(out, other))) check(line, by_index);
  }
  std::set<std::pair<int64_t, size_t>> written;
  for (const Record& line : journal_.emplace(path_).lines()) written.insert(check(line, by_index));
  journal_->repair();
  for (int64_t i = rank.rank; i < std::ssize(rows); i += rank.world_size) {
    for (size_t method = 0; method < settings_.size(); ++method) {
      if (!written.contains({rows[i].index, method})) pending_.push_back({&rows[i], method});
    }
  }
}

void LessonFile::write(size_t method, const Row& row) {
  auto line = OrderedJson::parse(row.json());
  line["meta"].update({{"settings", settings_[method]},
                       {"rank", rank_.rank},
                       {"world_size", rank_.world_size},
                       {"total_rows", digests_.size()},
                       {"source_digest", digests_.at(row.index)}});
  if (settings_.size() > 1) line["meta"]["mem_len"] = settings_[method].at("mem_len").get<int64_t>();
  journal_->append(line);
}

}  // namespace kvpress::detail
