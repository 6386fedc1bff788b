#pragma once

#include "grading/finding.hpp"

// Which of the values in some prose is its answer. The problem's text may help; the reference is never known here.
namespace kvpress::detail {

/// One kind of answer, such as a number or a date, as prose mentions it.
class ValueKind {
 public:
  virtual ~ValueKind() = default;

  /// Whole values or calculations. They point into `text`.
  virtual std::vector<std::string_view> mentions(std::string_view text) const = 0;
  /// The single values that those are made of.
  virtual std::vector<std::string_view> atoms(std::string_view text) const { return mentions(text); }
  /// Empty if it has none after all.
  virtual std::string value_of(std::string_view mention) const { return std::string(mention); }
  virtual bool are_same(std::string_view one, std::string_view other) const = 0;
};

/// Of several values, the one that the sentence's grammar and `question` point to. If they do not, or disagree, all.
Finding value_in_sentence(std::string_view sentence, std::string_view question, const ValueKind& kind);

/// That of the last sentence with a value, unless it only checks or comments on the one before.
Finding concluding_value(std::string_view text, std::string_view question, const ValueKind& kind);

/// Those that stand in no reason, purpose or aside.
std::vector<std::string> main_clause_values(std::string_view sentence, const ValueKind& kind);

/// As "egg" in "How many eggs are left?". Empty if the question counts nothing.
std::string counted_noun(std::string_view question);

/// Whether the two words that follow a value have the counted noun, as " brown eggs" has "egg".
bool leads_with(std::string_view sequel, std::string_view noun);

/// Whether a value is only a limit, as in "> 5", which is what "more than 5" gives.
bool is_bound(std::string_view value);

/// Whether the words that follow a value make it a limit or one of several, as "or more" and "otherwise" do.
bool leaves_open(std::string_view sequel);

/// Whether it starts with a word such as "Therefore".
bool is_conclusion(std::string_view sentence);

}  // namespace kvpress::detail
