#include "data/choices.hpp"

#include <array>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "data/literals.hpp"
#include "data/words.hpp"
#include "grading/graders.hpp"
#include "grading/patterns.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr size_t max_choices = 1000;

std::vector<AnswerChoice> choices_in(const Field& options) {
  const bool is_columnar = options.is_object() && options["text"].is_list();  // As in ARC and CommonsenseQA
  const Field listed = is_columnar ? options["text"] : options;
  if (listed.json().size() > max_choices) options.refuse(fmt::format("has more than {} choices", max_choices));
  std::vector<AnswerChoice> choices;
  if (listed.is_object()) {
    for (const auto& [label, text] : listed.json().items()) choices.push_back({label, as_text(text)});
    return choices;
  }
  for (const Field& option : listed.items()) {
    const std::string by_place(1, static_cast<char>('A' + choices.size() % 26));
    choices.push_back({option.is_object() ? option["letter"].text() : by_place,
                       as_text((option.is_object() ? option["content"] : option).json())});
  }
  if (is_columnar && options["label"]) {
    const std::vector<Field> labels = options["label"].items();
    if (labels.size() != choices.size()) options.refuse("must have as many labels as texts");
    for (size_t i = 0; i < labels.size(); ++i) choices[i].label = as_text(labels[i].json());
  }
  return choices;
}

std::vector<AnswerChoice> choices_in_columns(const Record& record, std::string_view prefix) {
  std::vector<AnswerChoice> choices;
  if (!record.find({fmt::format("{}A", prefix)})) return choices;
  for (char letter = 'A'; letter <= 'J'; ++letter) {
    if (const Field cell = record.find({fmt::format("{}{}", prefix, letter)}))
      choices.push_back({{letter}, std::string(trim(as_text(cell.json())))});
  }
  return choices;
}

/// Columns a, b and c may as well hold a problem's parameters, unless the reference names one of them.
bool are_choices(std::span<const AnswerChoice> columns, const Record& record) {
  if (columns.size() < 2) return false;
  const Field reference = record.find({"label", "answer", "gt"});
  return record.fields.contains("A") || (reference.is_text() && choice_labelled(columns, reference.text()) != nullptr);
}

/// "B" for "b", "(B)" or "B.".
std::string plain_label(std::string_view text) {
  std::string label = to_upper(trim(text));
  if (label.ends_with('.')) label.pop_back();
  std::erase_if(label, [](char c) { return c == '(' || c == ')'; });
  return label;
}

using Places = std::set<size_t>;

Places places_where(std::span<const AnswerChoice> choices, const auto& holds) {
  Places places;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (holds(choices[i])) places.insert(i);
  }
  return places;
}

/// The very same text goes first, as choices may differ only in case.
Places places_of_text(std::span<const AnswerChoice> choices, std::string_view text) {
  Places same = places_where(choices, [&](const AnswerChoice& choice) { return trim(choice.text) == trim(text); });
  if (!same.empty()) return same;
  const Words words(text);
  return places_where(choices, [&](const AnswerChoice& choice) { return words.are(choice.text); });
}

std::optional<size_t> as_index(std::string_view reference) {
  static const Regex integer(R"(^[0-9]{1,4}(\.0+)?$)");  // pandas turns 1 into 1.0.
  if (!is_all(integer, trim(reference))) return std::nullopt;
  return std::stoul(std::string(trim(reference)));
}

enum class Form { letter, text, index0, index1 };
constexpr std::array<std::string_view, 4> form_names{"letter", "text", "index0", "index1"};

std::string_view form_name(Form form) { return form_names.at(static_cast<size_t>(form)); }

Places places_named(std::span<const AnswerChoice> choices, const std::string& reference, Form form) {
  if (form == Form::text) return places_of_text(choices, reference);
  if (form == Form::letter) {
    const AnswerChoice* choice = choice_labelled(choices, reference);
    // Such as "(B) Paris", but not the choice "B. F. Skinner".
    if (choice == nullptr && places_of_text(choices, reference).empty())
      choice = choice_labelled(choices, choice_in({.text = reference}).answer());
    return choice == nullptr ? Places{} : Places{static_cast<size_t>(choice - choices.data())};
  }
  const size_t first = form == Form::index1 ? 1 : 0;
  const std::optional<size_t> index = as_index(reference);
  return index && *index >= first && *index - first < choices.size() ? Places{*index - first} : Places{};
}

/// The right choices, under each form in which all of a record's references name some.
using Readings = std::map<Form, Places>;

Readings readings_of(const Record& record, std::span<const AnswerChoice> choices,
                     std::span<const std::string> references) {
  if (references.size() > max_choices) fail("{}: the row has more than {} answers", record.place, max_choices);
  const Field stated = record.find({answer_form_field});
  if (stated && std::ranges::count(form_names, stated.text()) == 0)
    stated.refuse("must be letter, text, index0 or index1");
  Readings readings;
  for (const Form form : {Form::letter, Form::text, Form::index0, Form::index1}) {
    if (stated && stated.text() != form_name(form)) continue;
    for (const std::string& reference : references) {
      Places places = places_named(choices, reference, form);
      if (places.empty()) {
        readings.erase(form);
        break;
      }
      readings[form].merge(places);
    }
  }
  if (readings.empty()) {
    fail("{}: the answer {:?} is neither the letter nor the text of a choice, nor its index", record.place,
         references.front());
  }
  return readings;
}

/// A letter is taken for a letter. Other readings must agree.
const Readings::value_type& sure_reading(const Record& record, std::span<const AnswerChoice> choices,
                                         const Readings& readings) {
  const auto& first = *readings.begin();
  if (first.first == Form::letter) return first;
  for (const auto& [form, places] : readings) {
    if (places == first.second) continue;
    fail(
        "{}: the answer may mean choice {} (as {}) or {} (as {}), and the other rows do not settle it; give the "
        "letter, "
        "or a field {} that says text, index0 (from 0) or index1 (from 1)",
        record.place, choices[*first.second.begin()].label, form_name(first.first), choices[*places.begin()].label,
        form_name(form), answer_form_field);
  }
  return first;
}

using Forms = std::set<Form>;

void keep_those_that_fit(Forms& forms, const Readings& readings) {
  std::erase_if(forms, [&](Form form) { return !readings.contains(form); });
}

}  // namespace

std::vector<AnswerChoice> choices_of(const Record& record) {
  const Field options = record.find({"options", "choices"});
  if (options.is_text()) {
    const std::optional<Json> literal = parse_literal(options.text());
    if (!literal) options.refuse("must be a list or a dict, as JSON or Python write them");
    return choices_in(Field(*literal, record.place + ", options"));
  }
  if (options) return choices_in(options);
  for (const char* const prefix : {"choice_", "option_"}) {
    if (std::vector<AnswerChoice> choices = choices_in_columns(record, prefix); !choices.empty()) return choices;
  }
  const std::vector<AnswerChoice> columns = choices_in_columns(record, "");
  return are_choices(columns, record) ? columns : std::vector<AnswerChoice>();
}

std::string with_choices(std::string question, const Record& record) {
  const std::vector<AnswerChoice> choices = choices_of(record);
  // A stem may mention a choice's words, so its letter must stand before them too.
  const auto is_listed = [&](const AnswerChoice& choice) {
    return std::ranges::any_of(std::array{") ", ". ", ": "},
                               [&](const char* mark) { return contains(question, choice.label + mark + choice.text); });
  };
  if (std::ranges::all_of(choices, is_listed)) return question;
  question += "\n\nAnswer choices:";
  for (const AnswerChoice& choice : choices) question += fmt::format("\n({}) {}", choice.label, choice.text);
  return question;
}

std::vector<AnswerChoice> marked_choices(const Record& record, std::span<const std::string> references) {
  std::vector<AnswerChoice> choices = choices_of(record);
  if (choices.empty() || references.empty()) return choices;
  const Readings readings = readings_of(record, choices, references);
  for (const size_t place : sure_reading(record, choices, readings).second) choices[place].is_right = true;
  return choices;
}

void settle_answer_form(std::span<const AnsweredRecord> answered) {
  struct Question {
    Record* record;
    std::vector<AnswerChoice> choices;
    Readings readings;
    bool is_numbered;
  };
  std::vector<Question> questions;
  Forms fit_all{Form::letter, Form::text, Form::index0, Form::index1};
  Forms fit_numbers = fit_all;  // For a file that mixes forms
  for (const auto& [record, references] : answered) {
    std::vector<AnswerChoice> choices = choices_of(*record);
    if (choices.empty() || references.empty()) continue;
    Readings readings = readings_of(*record, choices, references);
    const bool is_numbered = !readings.contains(Form::letter) && as_index(references.front());
    keep_those_that_fit(fit_all, readings);
    if (is_numbered) keep_those_that_fit(fit_numbers, readings);
    if (fit_numbers.empty()) {
      fail("{}: the answer {} names a choice as {}, but earlier rows do not; give the letters", record->place,
           references.front(), form_name(readings.begin()->first));
    }
    questions.push_back({record, std::move(choices), std::move(readings), is_numbered});
  }
  for (auto& [record, choices, readings, is_numbered] : questions) {
    if (fit_all.empty() && !is_numbered) continue;
    const Forms& forms = fit_all.empty() ? fit_numbers : fit_all;
    const size_t ruled_out = std::erase_if(readings, [&](const auto& entry) { return !forms.contains(entry.first); });
    const Form form = sure_reading(*record, choices, readings).first;
    if (ruled_out > 0 && form != Form::letter) record->fields[answer_form_field] = form_name(form);
  }
}

const AnswerChoice* choice_labelled(std::span<const AnswerChoice> choices, std::string_view label) {
  const auto found = std::ranges::find(choices, plain_label(label),
                                       [](const AnswerChoice& choice) { return plain_label(choice.label); });
  return found == choices.end() ? nullptr : &*found;
}

std::optional<bool> picks_right_choice(std::span<const AnswerChoice> choices, std::string_view reply) {
  const auto is_right = [&](size_t place) { return choices[place].is_right; };
  if (const AnswerChoice* const bare = choice_labelled(choices, reply)) return bare->is_right;
  if (const Places whole = places_of_text(choices, reply); !whole.empty()) return std::ranges::any_of(whole, is_right);
  const Finding letter = choice_in({.text = reply});
  if (letter.is_undecided()) return std::nullopt;
  if (const AnswerChoice* const picked = choice_labelled(choices, letter.answer())) return picked->is_right;

  static const Regex denial(R"((?i)(\bnot|n't|\brather than|\binstead of) [^.,;\n]{1,80}?(?=[.,;\n]| but |\z))");
  const Words words(replaced(denial, searchable(reply), " , "));
  const Places mentioned = places_where(choices, [&](const AnswerChoice& choice) {
    return words.hold(choice.text) || (has_match(denial, searchable(choice.text)) && Words(reply).hold(choice.text));
  });
  // Who says "New York" has not picked "York" too.
  for (const size_t place : mentioned) {
    const Words own(choices[place].text);
    if (std::ranges::all_of(mentioned, [&](size_t other) { return own.hold(choices[other].text); }))
      return is_right(place);
  }
  return mentioned.empty() ? std::optional(false) : std::nullopt;
}

}  // namespace kvpress::detail
