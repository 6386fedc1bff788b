#include <kvpress/reasoning/files.hpp>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "data/choices.hpp"
#include "data/decimal_marks.hpp"
#include "reasoning/meta.hpp"
#include "runs/journal.hpp"
#include "runs/run_settings.hpp"

namespace kvpress::reasoning {
namespace {

using detail::fail;
using detail::Field;
using detail::Json;
using detail::rank_path;

/// Of all that a row's result depends on, which its own results must not change.
std::string source_digest(const Row& row, const std::string& answer) {
  uint64_t state = 0;
  for (const std::string* const part : {&row.prompt, &answer, &row.think}) state = detail::digest(state, *part);
  return fmt::format("{:016x}", state);
}

/// The first field of the data that differs. Any may be part of the reference, as MedCalc's limits are.
std::string changed_field(const Json& stored, const Json& wanted) {
  if (!stored.is_object() || !wanted.is_object()) return "";
  const auto text = [](const Json& fields, const std::string& key) {
    return fields.contains(key) && !fields.at(key).is_null() ? detail::as_text(fields.at(key)) : "";
  };
  const Json as_written = wanted.value(detail::as_written_field, Json::object());
  for (const Json* const fields : {&stored, &wanted}) {
    for (const auto& field : fields->items()) {
      const std::string& key = field.key();
      if (key == detail::as_written_field) continue;
      // kvpress 0.1 stored each cell as it was written, and nothing that only the file's path or other rows tell.
      if ((key == "task" || key == detail::answer_form_field) && !stored.contains(key)) continue;
      if (as_written.contains(key) && text(stored, key) == text(as_written, key)) continue;
      if (text(stored, key) != text(wanted, key)) return key;
    }
  }
  return "";
}

/// Whether `stored` is what kvpress 0.1 took from these fields: a cell as it was written, and nothing from `answers`.
bool is_first_reading(const Json& stored, const Row& row, const Json& input) {
  if (stored.is_string() && detail::as_text(stored).empty())
    return static_cast<bool>(detail::Record{input, row.place}.find({"answers"}));
  const Json* const cell = detail::cell_written_as(input, stored);
  return cell != nullptr && cell->dump() == row.answer;
}

/// Why a stored line does not belong to `row`. Empty if it does.
std::string row_difference(const Field& line, const Row& row) {
  const Field meta = line["meta"];
  const Json input = detail::parse_json(row.input, row.place);
  const std::string field = changed_field(meta["input"] ? meta["input"].json() : Json(), input);
  if (!field.empty()) return fmt::format("its field {:?} changed", field);
  if (meta["mode"].text_or("") != row.mode)
    return fmt::format("its mode was {}, and is now {}", meta["mode"].text_or(""), row.mode);
  const std::string& digest = meta["source_digest"].text();
  if (digest == source_digest(row, row.answer)) return "";
  const Json answer = line.json().value("answer", Json());
  if (is_first_reading(answer, row, input) && digest == source_digest(row, answer.dump())) return "";
  return meta["prompt"].text_or("") != row.prompt ? "its prompt changed" : "its trace or its reference changed";
}

}  // namespace

struct RowFile::Parts {
  std::filesystem::path path;
  Rank rank;
  Json settings;
  std::map<int64_t, std::string> digests;
  std::vector<Row> pending;
  std::optional<detail::Journal> journal;

  /// Why the line cannot be kept. Empty if it can.
  std::string difference(const Field& line, const std::map<int64_t, const Row*>& rows) const {
    const Field meta = line["meta"];
    std::string setting = detail::settings_difference(meta["settings"] ? meta["settings"].json() : Json(), settings);
    if (!setting.empty()) return setting;
    if (meta["world_size"].integer(1) != rank.world_size)
      return fmt::format("the world size was {}, and is now {}", meta["world_size"].integer(1), rank.world_size);
    const int64_t index = meta["row"].integer(0);
    const std::string change = rows.contains(index) ? row_difference(line, *rows.at(index)) : "it is gone";
    return change.empty() ? "" : fmt::format("row {} of the data is not the same: {}", index, change);
  }

  /// Returns the line's row.
  int64_t check(const detail::Record& record, const std::map<int64_t, const Row*>& rows) const {
    const Field line(record.fields, record.place);
    if (const std::string reason = difference(line, rows); !reason.empty())
      fail("{} was made under other settings: {}. Choose another output, or remove it", record.place, reason);
    return line["meta"]["row"].integer(0);
  }
};

RowFile::RowFile(const std::filesystem::path& out, const Rank& rank, const std::string& settings,
                 std::span<const Row> rows)
    : parts_(std::make_unique<Parts>(rank_path(out, rank.rank), rank, detail::parse_json(settings, "the settings"))) {
  if (rank.rank < 0 || rank.rank >= rank.world_size)
    fail("rank {} is outside a world of size {}", rank.rank, rank.world_size);
  std::map<int64_t, const Row*> by_index;
  for (const Row& row : rows) {
    by_index[row.index] = &row;
    parts_->digests[row.index] = source_digest(row, row.answer);
  }
  // Rank 0 is in every run, and the next rank's file would be left over from a larger one.
  for (const int64_t other : {int64_t{0}, rank.world_size}) {
    if (other == rank.rank || !is_regular_file(rank_path(out, other))) continue;
    for (const detail::Record& line : detail::Journal::read(rank_path(out, other))) parts_->check(line, by_index);
  }
  std::set<int64_t> written;
  for (const detail::Record& line : parts_->journal.emplace(parts_->path).lines())
    written.insert(parts_->check(line, by_index));
  parts_->journal->repair();
  for (int64_t i = rank.rank; i < std::ssize(rows); i += rank.world_size) {
    if (!written.contains(rows[i].index)) parts_->pending.push_back(rows[i]);
  }
}

RowFile::~RowFile() = default;

const std::filesystem::path& RowFile::path() const { return parts_->path; }
const std::vector<Row>& RowFile::pending() const { return parts_->pending; }

void RowFile::write(const Row& row) {
  auto line = detail::OrderedJson::parse(row.json());
  line["meta"].update({{"settings", parts_->settings},
                       {"rank", parts_->rank.rank},
                       {"world_size", parts_->rank.world_size},
                       {"total_rows", parts_->digests.size()},
                       {"source_digest", parts_->digests.at(row.index)}});
  parts_->journal->append(line);
}

}  // namespace kvpress::reasoning
