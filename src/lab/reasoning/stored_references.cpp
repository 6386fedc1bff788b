#include "core/fail.hpp"
#include "data/decimal_marks.hpp"
#include "data/doubts.hpp"
#include "reasoning/problems.hpp"
#include "reasoning/scores.hpp"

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

/// MedCalc's references are never lists, so they need no separator to be read.
void settle_medcalc(std::span<StoredRow> rows, std::vector<Record>& inputs, const Notify& warn) {
  try {
    std::vector<Record> settled = inputs;
    settle_decimal_marks(settled);
    inputs = std::move(settled);
  } catch (const InputError& error) {
    warn(fmt::format("rows whose numbers are in doubt are not graded: {}", error.what()));
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!settles_alone(inputs[i])) rows[i].answer = answer_json({});
    }
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    if (const Json* const read = cell_written_as(inputs[i].fields, Json::parse(rows[i].answer)))
      rows[i].answer = read->dump();
  }
}

void settle_choices(std::span<StoredRow> rows, std::span<AnsweredRecord> answered, const Notify& warn) {
  try {
    return settle_answer_form(answered);
  } catch (const InputError& error) {
    warn(fmt::format("rows whose right choice is not known are not graded: {}", error.what()));
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    try {
      marked_choices(*answered[i].record, answered[i].references);
    } catch (const InputError&) {
      rows[i].answer = answer_json({});
      answered[i].references.clear();
    }
  }
}

}  // namespace

std::map<size_t, reasoning::Row> settle_references(std::span<StoredRow> rows, const Notify& warn) {
  const std::string& mode = rows.front().mode;
  if (has_official_grader(mode)) return {};
  std::vector<Record> inputs;
  for (const StoredRow& row : rows) inputs.push_back(input_of(row));
  if (mode == "medcalc") settle_medcalc(rows, inputs, warn);
  std::vector<AnsweredRecord> answered;
  for (size_t i = 0; i < rows.size(); ++i) answered.push_back({&inputs[i], as_texts(Json::parse(rows[i].answer))});
  if (mode == "medxpertqa" || mode == "ruler") settle_choices(rows, answered, warn);
  for (size_t i = 0; i < rows.size(); ++i) rows[i].input = inputs[i].fields.dump();
  if (mode != "math" && mode != "ruler") return {};

  std::map<size_t, reasoning::Row> readings;
  for (const Doubt& doubt : doubts_in(answered)) {
    if (rows[doubt.record].is_foreign) fail("{}", doubt.message);
    if (readings.empty())
      warn("replies whose grade depends on how a reference is read are undecided: " + doubt.message);
    reasoning::Row& other = readings[doubt.record] = static_cast<const reasoning::Row&>(rows[doubt.record]);
    if (!doubt.other_task.empty()) inputs[doubt.record].fields["task"] = doubt.other_task;
    if (!doubt.other_references.empty()) other.answer = Json(doubt.other_references).dump();
    other.input = inputs[doubt.record].fields.dump();
  }
  return readings;
}

}  // namespace kvpress::detail
