#pragma once

#include <kvpress/reasoning/files.hpp>
#include <optional>

namespace kvpress::detail {

/// A grade, and what a reader needs to check it.
struct Verdict {
  double grade = 0;
  std::string reference;      ///< Without a worked solution's steps
  std::string extracted;      ///< Empty if the reply has no answer, or if the grader reads all of it
  bool is_undecided = false;  ///< The reply leaves open which answer it gives. Its grade is then 0.
};

/// reasoning::grade(), for a reply that ended as the row's meta says.
std::optional<Verdict> judge(const reasoning::Row& row, std::string_view response);

}  // namespace kvpress::detail
