#include "reasoning/lesson_file.hpp"
#include "support/problems.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Writes a teacher's output as kvpress 0.1 did, with the `cells` and `answers` just as they stand in the data.
void write_as_first_release(const std::filesystem::path& out, const std::string& settings, std::vector<Row> rows,
                            const std::vector<json>& cells, const std::vector<json>& answers,
                            const std::string& reply) {
  for (Row& row : rows) {
    row.input = cells.at(row.index).dump();
    row.answer = answers.at(row.index).dump();
    row.teacher_text = reply;
  }
  kvpress::detail::LessonFile file(out, {});
  file.resume(std::vector(1, json::parse(settings)), rows);
  for (const Row& row : rows) file.write(0, row);
}

bool is_complete(const std::filesystem::path& out, const std::string& settings, const std::string& data) {
  return kvpress::detail::LessonFile(out, {})
      .resume(std::vector(1, json::parse(settings)), problems_in("data", data))
      .empty();
}

}  // namespace

TEST_CASE("rows that hold their cells as written resume, and are graded rightly or not at all") {
  const TemporaryFolder folder;
  std::vector<json> accuracies;
  Words score_all{"score", "--json"};
  // Each is a run of its own, by its seed.
  const auto resumes = [&](const std::string& data, const std::vector<json>& cells, const std::vector<json>& answers,
                           const std::string& reply, const json& accuracy) {
    CAPTURE(data);
    const std::filesystem::path out = folder / std::to_string(accuracies.size());
    const std::string settings = json{{"seed", accuracies.size()}}.dump();
    write_as_first_release(out, settings, problems_in("data", data), cells, answers, reply);
    CHECK(is_complete(out, settings, data));
    accuracies.push_back(accuracy);
    score_all.push_back(out.string() + ".rank0.jsonl");
  };
  resumes("problem;answer\np;8,5\n", {{{"problem", "p"}, {"answer", "8,5"}}}, {"8,5"}, "\\boxed{5, 8}", 0);
  CHECK_REFUSED(is_complete(folder / "0", R"({"seed": 0})", "problem;answer\np;8,6\n"), R"("answer" changed)");
  for (const auto& [truth, low, high, reply] :
       std::vector<std::array<std::string, 4>>{{"1200", "1,140", "1,260", "1150"}, {"2,5", "2,375", "2,625", "2.6"}}) {
    resumes(fmt::format("Patient Note,Question,Ground Truth Answer,Lower Limit,Upper Limit\nn,q,{:?},{:?},{:?}\n",
                        truth, low, high),
            {{{"Patient Note", "n"},
              {"Question", "q"},
              {"Ground Truth Answer", truth},
              {"Lower Limit", low},
              {"Upper Limit", high}}},
            {truth}, reply, 1);
  }
  const json squad{{"context", "c"}, {"question", "q"}, {"answers", {{"text", {"2", "two"}}}}};
  resumes(squad.dump(), {squad}, {""}, "two", 1);
  const json ruler{{"input", "How many?"}, {"outputs", {"7", "seven"}}};
  json with_task = ruler;
  with_task["task"] = "qa";
  resumes(with_task.dump(), {ruler}, {ruler["outputs"]}, "7", 0);
  resumes(with_task.dump(), {ruler}, {ruler["outputs"]}, "7, or seven", 1);
  const auto indexed = [](int index) { return json{{"question", "q"}, {"options", {"x", "y"}}, {"answer", index}}; };
  const std::vector<json> from_zero{indexed(1), indexed(0), indexed(1), indexed(1)};
  resumes(as_lines(from_zero), from_zero, {1, 0, 1, 1}, "B", 0.75);

  const std::string settings = json{{"seed", accuracies.size()}}.dump();
  write_as_first_release(folder / "open", settings, {problem(indexed(0))}, {indexed(1)}, {1}, "B");
  accuracies.emplace_back();
  score_all.push_back(folder / "open.rank0.jsonl");

  const Outcome outcome = run_program(score_all);
  CHECK_THAT(outcome.err, ContainsSubstring(R"("8,5" may be one number or two)") && ContainsSubstring("no task") &&
                              ContainsSubstring("right choice is not known"));
  write_bytes(folder / "printed", outcome.out);
  const std::vector<json> lines = read_json_lines(folder / "printed");
  CHECK(lines.size() == accuracies.size());
  for (const json& line : lines) {
    CAPTURE(line);
    CHECK(line["accuracy"] == accuracies.at(line["settings"]["seed"]));
    CHECK(line["undecided"] == (line["accuracy"] == 0 ? 1 : 0));
  }
}

TEST_CASE("score refuses another tool's rows whose references are in doubt") {
  const TemporaryFolder folder;
  write_bytes(folder / "rows.csv", "think,student_text,answer\nt,8.5,\"8,5\"\n");
  check_refused({"score", folder / "rows.csv"}, R"(line 2: the answer "8,5" may be one number or two)");
}
