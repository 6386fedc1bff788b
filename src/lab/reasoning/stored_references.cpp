#include "reasoning/stored_references.hpp"

#include <kvpress/core/error.hpp>

#include "core/fail.hpp"
#include "data/decimal_marks.hpp"
#include "data/doubts.hpp"

namespace kvpress::detail {
namespace {

bool settles_alone(Record& input) {
  for (const char* const name : {"Ground Truth Answer", "Lower Limit", "Upper Limit"}) {
    if (const Field cell = input.find({name}); cell.is_text() && may_have_thousands(cell.text())) return false;
  }
  try {
    settle_decimal_marks({&input, 1});
    return true;
  } catch (const InputError&) {
    return false;
  }
}

/// One run's rows, with their fields parsed.
class StoredRows {
 public:
  explicit StoredRows(std::span<reasoning::Row* const> rows) : rows_(rows) {
    for (const reasoning::Row* const row : rows) {
      Json input = Json::parse(row->input);
      inputs_.push_back({input.is_object() ? std::move(input) : Json::object(), row->place});
    }
  }

  /// MedCalc's references are never lists, so they need no separator to be read.
  std::string settle_medcalc() {
    std::string warning;
    try {
      std::vector<Record> settled = inputs_;
      settle_decimal_marks(settled);
      inputs_ = std::move(settled);
    } catch (const InputError& error) {
      warning = fmt::format("rows whose numbers are in doubt are not graded: {}", error.what());
      for (size_t i = 0; i < rows_.size(); ++i) {
        if (!settles_alone(inputs_[i])) rows_[i]->answer = reasoning::Row().answer;
      }
    }
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (const Json* const read = cell_written_as(inputs_[i].fields, answer(i))) rows_[i]->answer = read->dump();
      rows_[i]->input = inputs_[i].fields.dump();
    }
    return warning;
  }

  std::string settle_choices() {
    std::vector<AnsweredRecord> answered;
    for (size_t i = 0; i < rows_.size(); ++i) answered.push_back({&inputs_[i], as_texts(answer(i))});
    std::string warning;
    try {
      settle_answer_form(answered);
    } catch (const InputError& error) {
      warning = fmt::format("rows whose right choice is not known are not graded: {}", error.what());
    }
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (inputs_[i].fields.contains(answer_form_field)) rows_[i]->input = inputs_[i].fields.dump();
      try {
        if (!warning.empty()) marked_choices(inputs_[i], answered[i].references);
      } catch (const InputError&) {
        rows_[i]->answer = reasoning::Row().answer;
      }
    }
    return warning;
  }

  void add_other_readings(StoredDoubts& found) {
    std::vector<AnsweredRecord> answered;
    for (size_t i = 0; i < rows_.size(); ++i) answered.push_back({&inputs_[i], as_texts(answer(i))});
    for (const Doubt& doubt : doubts_in(answered)) {
      reasoning::Row other = *rows_[doubt.record];
      if (!Json::parse(other.meta).contains("format_version")) fail("{}", doubt.message);
      if (found.other_readings.empty())
        found.warnings.push_back("replies whose grade depends on how a reference is read are undecided: " +
                                 doubt.message);
      Json input = inputs_[doubt.record].fields;
      if (!doubt.other_task.empty()) input["task"] = doubt.other_task;
      if (!doubt.other_references.empty()) other.answer = Json(doubt.other_references).dump();
      other.input = input.dump();
      found.other_readings.emplace(doubt.record, std::move(other));
    }
  }

 private:
  Json answer(size_t row) const { return Json::parse(rows_[row]->answer); }

  std::span<reasoning::Row* const> rows_;
  std::vector<Record> inputs_;
};

}  // namespace

StoredDoubts settle_stored_references(std::span<reasoning::Row* const> rows) {
  if (rows.empty()) return {};
  const std::string& mode = rows.front()->mode;
  StoredRows stored(rows);
  StoredDoubts found;
  if (mode == "medcalc") found.warnings = {stored.settle_medcalc()};
  if (mode == "medxpertqa" || mode == "ruler") found.warnings = {stored.settle_choices()};
  if (mode == "math" || mode == "ruler") stored.add_other_readings(found);
  std::erase(found.warnings, "");
  return found;
}

}  // namespace kvpress::detail
