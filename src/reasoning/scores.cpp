#include "reasoning/scores.hpp"

#include <fmt/format.h>

#include <kvpress/reasoning/teacher_student.hpp>

#include "core/files.hpp"

namespace kvpress::detail {
namespace {

/// For messages.
std::string title_of(const ScoreGroup& group) {
  std::string name = group.method;
  if (group.mem_len > 0) name += fmt::format(" at mem_len {}", group.mem_len);
  return group.distinction.empty() ? name : fmt::format("{} ({})", name, group.label());
}

void warn_of_doubts(const ScoreGroup& group, const Notify& warn) {
  if (const std::string gaps = group.coverage.gaps(); !gaps.empty()) warn(title_of(group) + ": " + gaps);
  if (group.unanswered > 0) {
    warn(fmt::format("{}: {} of {} rows were not answered, as they were too long for the model; they count as wrong",
                     title_of(group), group.unanswered, group.responses.size()));
  }
  for (const std::string& warning : group.warnings) warn(warning);
}

}  // namespace

OrderedJson GroupScore::json(const ScoreGroup& group) const {
  OrderedJson line{{"method", group.method},
                   {"mem_len", group.mem_len},
                   {"mode", group.mode},
                   {"model", group.model},
                   {"rows", group.responses.size()},
                   {"graded", graded},
                   {"unanswered", group.unanswered},
                   {"accuracy", nullptr},
                   {"kept_per_head", group.kept_per_head},
                   {"cache_bytes", group.cache_bytes}};
  if (graded > 0)
    line.update({{"accuracy", accuracy.mean}, {"accuracy_low", accuracy.low}, {"accuracy_high", accuracy.high}});
  if (grader_input) line["grader_input"] = grader_input->string();
  line.update({{"differs_in", group.distinction}, {"settings", group.settings}});
  return line;
}

GroupScore GroupGrader::score(const ScoreGroup& group, const Notify& warn) {
  warn_of_doubts(group, warn);
  std::vector<double> grades;
  for (const auto& [row, response] : group.responses) {
    if (const std::optional<double> grade = reasoning::grade(row, response)) grades.push_back(*grade);
  }
  GroupScore result{.graded = grades.size(), .accuracy = score_interval(grades)};
  if (const std::optional<GraderInput> input = grader_input(group)) {
    result.grader_input = write(*input, group);
  } else if (grades.size() < group.responses.size()) {
    warn("some rows have no reference answer, and are not graded");
  }
  return result;
}

std::filesystem::path GroupGrader::write(const GraderInput& input, const ScoreGroup& group) {
  std::string name = fmt::format("{}.{}.{}", group.mode, group.method.substr(0, 100), group.mem_len);
  if (!group.distinction.empty()) name += "." + group.label().substr(0, 60);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '_');
  while (!names_taken_.insert(name).second) name += '_';
  std::filesystem::path file = folder_ / (name + input.suffix);
  write_atomically(file, input.text);
  return file;
}

}  // namespace kvpress::detail
