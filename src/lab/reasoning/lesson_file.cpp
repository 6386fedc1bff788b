#include "reasoning/lesson_file.hpp"

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "data/decimal_marks.hpp"
#include "reasoning/problems.hpp"
#include "store/run_settings.hpp"
#include "store/upgrade.hpp"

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
  const auto text = [](const Json& value) { return value.is_null() ? "" : as_text(value); };
  for (const Json* const fields : {&stored, &wanted}) {
    for (const auto& [key, value] : fields->items()) {
      if (key != as_written_field && text(stored.value(key, Json())) != text(wanted.value(key, Json()))) return key;
    }
  }
  return "";
}

/// Why a stored row was not made from `source`. Empty if it was.
std::string source_difference(const StoredRow& stored, const Row& source) {
  const Record input = input_of(source);
  const std::string field = changed_field(upgraded_input(input_of(stored).fields, input.fields), input.fields);
  if (!field.empty()) return fmt::format("its field {:?} changed", field);
  if (stored.mode != source.mode) return fmt::format("its mode was {}, and is now {}", stored.mode, source.mode);
  const auto is_digested = [&](const std::string& answer) {
    return stored.source_digest == source_digest(source, answer);
  };
  if (is_digested(source.answer) || std::ranges::any_of(earlier_answers(input, source.answer), is_digested)) return "";
  return stored.prompt != source.prompt ? "its prompt changed" : "its trace or its reference changed";
}

}  // namespace

LessonFile::LessonFile(const std::filesystem::path& out, const Rank& rank)
    : rank_(rank), store_(out, Store::Layout::by_rank, rank) {
  for (Record& line : store_.take_lines()) stored_.push_back(read_row(std::move(line), out, ""));
}

std::optional<size_t> LessonFile::method_of(const StoredRow& stored) {
  if (settings_.size() == 1) return 0;  // Comparing the settings then names any difference.
  for (size_t method = 0; method < settings_.size(); ++method) {
    Json& own = settings_[method];
    if (own.at("method") != stored.meta.method) continue;
    // A method that has no use for mem_len has 0 among several, but recorded the flag if it first ran alone.
    if (own.at("mem_len") == 0) own["mem_len"] = stored.meta.mem_len;
    if (own.at("mem_len") == stored.meta.mem_len) return method;
  }
  return std::nullopt;
}

std::string LessonFile::difference(const StoredRow& stored, std::optional<size_t> method) const {
  if (!method && stored.meta.method.empty()) return "it is not a student's";
  if (!method)
    return fmt::format("it has {} at mem_len {}, which this run does not name", stored.meta.method,
                       stored.meta.mem_len);
  if (std::string setting = settings_difference(stored.settings, settings_[*method]); !setting.empty()) return setting;
  if (stored.rank.world_size != rank_.world_size)
    return fmt::format("the world size was {}, and is now {}", stored.rank.world_size, rank_.world_size);
  const auto source = sources_.find(stored.index);
  const std::string change = source == sources_.end() ? "it is gone" : source_difference(stored, *source->second);
  return change.empty() ? "" : fmt::format("row {} of the data is not the same: {}", stored.index, change);
}

std::vector<Lesson> LessonFile::resume(std::vector<Json> settings, std::span<const Row> rows) {
  settings_ = std::move(settings);
  for (const Row& row : rows) sources_[row.index] = &row;
  std::set<std::pair<int64_t, size_t>> written;
  for (const StoredRow& stored : stored_) {
    const std::optional<size_t> method = method_of(stored);
    if (const std::string reason = difference(stored, method); !reason.empty())
      fail("{} was made under other settings: {}. Choose another output, or remove it", stored.place, reason);
    written.emplace(stored.index, *method);
  }
  store_.begin();
  std::vector<Lesson> pending;
  for (int64_t i = rank_.rank; i < std::ssize(rows); i += rank_.world_size) {
    for (size_t method = 0; method < settings_.size(); ++method) {
      if (!written.contains({rows[i].index, method})) pending.push_back({&rows[i], method});
    }
  }
  return pending;
}

void LessonFile::write(size_t method, const Row& row) {
  const Row& source = *sources_.at(row.index);
  OrderedJson line = line_of(row);
  line["meta"].update({{"settings", settings_[method]},
                       {"rank", rank_.rank},
                       {"world_size", rank_.world_size},
                       {"total_rows", sources_.size()},
                       {"source_digest", source_digest(source, source.answer)}});
  if (settings_.size() > 1) line["meta"]["mem_len"] = settings_[method].at("mem_len").get<int64_t>();
  store_.append(line);
}

}  // namespace kvpress::detail
