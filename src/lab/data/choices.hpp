#pragma once

#include <optional>
#include <span>

#include "data/records.hpp"

// The choices of a multiple-choice record, and which of them a reference or a reply names.
namespace kvpress::detail {

struct AnswerChoice {
  std::string label;  ///< A letter, unless the record has labels of its own
  std::string text;
  bool is_right = false;
};

/// From `options` or `choices`, or from columns such as `choice_A` or `A`. Empty if the record has none.
std::vector<AnswerChoice> choices_of(const Record& record);
/// `question`, and the record's choices unless it lists them itself.
std::string with_choices(std::string question, const Record& record);

/// The record's choices, with those marked that the references name by letter, text or index. Throws if they name none,
/// or may mean different ones.
std::vector<AnswerChoice> marked_choices(const Record& record, std::span<const std::string> references);

/// The field that says how a record's references name its choices: letter, text, index0 or index1.
constexpr const char* answer_form_field = "answer_form";

struct AnsweredRecord {
  Record* record;
  std::vector<std::string> references;
};
/// One record cannot tell whether 1 is the first choice, the second, or a choice's text, but a file has one way for
/// all. Writes that into the records that need it. Throws where marked_choices() would still do so.
void settle_answer_form(std::span<const AnsweredRecord> answered);

/// Null if no choice has it.
const AnswerChoice* choice_labelled(std::span<const AnswerChoice> choices, std::string_view label);
/// Whether a reply in free text picks a right choice: by its letter, or else by its text and no other's.
/// Empty if it leaves open which of several it picks.
std::optional<bool> picks_right_choice(std::span<const AnswerChoice> choices, std::string_view reply);

}  // namespace kvpress::detail
