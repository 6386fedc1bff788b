// Programs that were written for the released paths and names compile without a warning.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wdeprecated-declarations"

#include <kvpress/pipeline/rows.hpp>

// This header is enough for these, as it was.
static_assert(std::is_same_v<kvpress::Row, kvpress::reasoning::Row>);
static_assert(std::is_same_v<kvpress::Rank, kvpress::reasoning::Rank>);
static_assert(std::is_same_v<kvpress::RowFile, kvpress::reasoning::RowFile>);

#include <kvpress/pipeline/teacher_student.hpp>

static_assert(std::is_same_v<kvpress::RowSink, kvpress::reasoning::RowSink>);
static_assert(std::is_same_v<kvpress::Method::Trace, kvpress::reasoning::Method::Trace>);
static_assert(std::is_same_v<kvpress::TeacherOptions, kvpress::reasoning::TeacherOptions>);
static_assert(std::is_same_v<kvpress::StudentOptions, kvpress::reasoning::StudentOptions>);

#include "support/models.hpp"

TEST_CASE("a program with the released names runs from problems to grades") {
  const kvpress::test::TemporaryFolder folder;
  kvpress::test::write_bytes(folder / "a.jsonl", R"({"problem": "2 + 2?", "answer": 4})");
  const std::vector<kvpress::Row> problems = kvpress::read_problems(folder / "a.jsonl");
  CHECK(kvpress::read_problems(folder / "a.jsonl", "math", "cp1252").at(0).json() == problems.at(0).json());

  const kvpress::Pipeline& pipeline = kvpress::test::tiny();
  kvpress::RowFile file(folder / "teacher", kvpress::Rank(), "{}", problems);
  kvpress::run_teacher(pipeline, file.pending(), {.generate = {.max_new_tokens = 4}},
                       [&](const kvpress::Row& row, auto /*warnings*/) { file.write(row); });
  const std::vector<kvpress::Row> traces = kvpress::read_traces(std::array{file.path()});
  CHECK(kvpress::read_traces(std::array{file.path()}, "math", "").size() == 1);

  std::vector<kvpress::Row> answers;
  kvpress::run_student(pipeline, traces,
                       {kvpress::Method::make(kvpress::builtin_presses(), "full", 8), false, {.max_new_tokens = 2}},
                       [&](const kvpress::Row& row, auto /*warnings*/) { answers.push_back(row); });
  REQUIRE(answers.size() == 1);
  CHECK(kvpress::grade(answers[0], "4") == 1);
  CHECK(grade(answers[0], "5") == 0);  // Found by its argument
}

TEST_CASE("a name is not ambiguous where both namespaces are open") {
  using namespace kvpress;
  using namespace kvpress::reasoning;
  const Row row{.mode = "math", .answer = "4"};
  CHECK(grade(row, "4") == 1);
}

#pragma GCC diagnostic pop
