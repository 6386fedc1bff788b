#pragma once

#include <string>
#include <vector>

namespace kvpress::detail {

/// One sample, with what several methods answered. All its strings are text.
struct AnsweredSample {
  struct Answer {
    std::string method;
    std::string text;
    std::string extracted;  ///< What the grader took for the answer, if it does not read all of the text
    double grade = 0;       ///< From 0 to 1
    bool is_undecided = false;
  };

  std::string title;
  std::string question;
  std::string trace;  ///< What a teacher wrote for the students, if any
  std::string reference;
  std::vector<Answer> answers;  ///< The first is what the others are compared with.
};

/// Each sample's answers side by side. The samples in which most grades changed come first, and then those in which
/// most answers did.
std::string answers_html(std::vector<AnsweredSample> samples);

}  // namespace kvpress::detail
