#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "grading/finding.hpp"

// Where in a reply its answer stands. docs/grading.md has the rules.
namespace kvpress::detail {

struct Reply {
  std::string_view text;
  bool is_student = false;    ///< It was prompted to begin with its answer.
  bool is_cut_off = false;    ///< It reached the limit on tokens.
  std::string_view question;  ///< What it replies to, if that is known
};

/// The answer that a text seems to begin with, if any.
struct Opening {
  std::string answer;
  bool is_bare = false;  ///< It has at most a short unit with it, so it is not the start of the working.
};

/// Knows one kind of answer, such as a number or a letter. Each function gives an empty result if it finds none.
class AnswerReader {
 public:
  virtual ~AnswerReader() = default;

  /// From the contents of a box.
  virtual std::string boxed(std::string_view contents) const { return std::string(contents); }
  virtual Opening opening(std::string_view text) const = 0;
  /// From the line that follows "the answer is" or the like.
  virtual Finding stated(std::string_view line) const = 0;
  /// From a student's first line, which an explanation follows.
  virtual Finding headline(std::string_view /*line*/) const { return {}; }
  /// The last resort, for a reply that is complete but marks nothing as its answer.
  virtual Finding concluded(std::string_view text) const = 0;
  virtual bool are_same(std::string_view one, std::string_view other) const { return one == other; }
};

Finding find_answer(const Reply& reply, const AnswerReader& reader);

/// The contents of the last \boxed{} that is closed and not blank. Boxes with only a comma, "and" or "or" between them
/// are one list, and all of it is returned. `text` must be valid UTF-8.
std::vector<std::string_view> last_boxes(std::string_view text);

/// The start of a text, up to the first line break and of at most 2,000 bytes.
std::string_view first_line(std::string_view text);

/// With invalid UTF-8 replaced and plain line breaks, as patterns need it.
std::string searchable(std::string_view text);

}  // namespace kvpress::detail
