#include "reasoning/stored_references.hpp"

#include <kvpress/core/error.hpp>

#include "core/fail.hpp"
#include "data/decimal_marks.hpp"
#include "data/layouts.hpp"

namespace kvpress::detail {
namespace {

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
    try {
      settle_decimal_marks(inputs_);
    } catch (const InputError& error) {
      return fmt::format("some rows may be graded wrongly: {}", error.what());
    }
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (const Json* const read = cell_written_as(inputs_[i].fields, answer(i))) rows_[i]->answer = read->dump();
      rows_[i]->input = inputs_[i].fields.dump();
    }
    return "";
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

  std::string comma_warning() const {
    CommaDoubt doubt;
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (!inputs_[i].fields.contains(as_written_field)) doubt.add(as_text(answer(i)), rows_[i]->place);
    }
    return doubt.warning();
  }

  std::string task_warning() const {
    for (const Record& input : inputs_) {
      if (std::string warning = missing_task_warning(input); !warning.empty()) return warning;
    }
    return "";
  }

 private:
  Json answer(size_t row) const { return Json::parse(rows_[row]->answer); }

  std::span<reasoning::Row* const> rows_;
  std::vector<Record> inputs_;
};

}  // namespace

std::vector<std::string> settle_stored_references(std::span<reasoning::Row* const> rows) {
  if (rows.empty()) return {};
  const std::string& mode = rows.front()->mode;
  StoredRows stored(rows);
  std::vector<std::string> warnings;
  if (mode == "medcalc") warnings = {stored.settle_medcalc()};
  if (mode == "medxpertqa") warnings = {stored.settle_choices()};
  if (mode == "math") warnings = {stored.comma_warning()};
  if (mode == "ruler") warnings = {stored.settle_choices(), stored.comma_warning(), stored.task_warning()};
  std::erase(warnings, "");
  return warnings;
}

}  // namespace kvpress::detail
