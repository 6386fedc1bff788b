#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress::test;

namespace {

struct Job {
  TemporaryFolder folder;

  Job() {
    std::string lines;
    for (int i = 0; i < 5; ++i)
      lines += json{{"problem", "Count to" + std::string(7 * i + 1, '9')}, {"answer", i}}.dump() + "\n";
    write_bytes(folder / "data.jsonl", lines);
  }

  Words teacher(const std::string& out) const {
    return {"teacher", "--data",  folder / "data.jsonl", "--model_name", tiny_model("qwen3"),
            "--dtype", "float32", "--out_jsonl",         folder / out,   "--teacher_decode_tokens",
            "40"};
  }

  std::filesystem::path file(const std::string& out, int rank = 0) const {
    return folder / fmt::format("{}.rank{}.jsonl", out, rank);
  }

  /// By row, from all ranks; fails if a row comes twice.
  std::map<int, std::string> texts(const std::string& out, int ranks = 1, const char* field = "think") const {
    std::map<int, std::string> all;
    for (int rank = 0; rank < ranks; ++rank) {
      for (const json& row : read_json_lines(file(out, rank)))
        CHECK(all.emplace(row["meta"]["row"], row[field]).second);
    }
    return all;
  }
};

}  // namespace

TEST_CASE("two ranks equal one, and a batch equals solo runs") {
  const Job job;
  output_of(job.teacher("solo") + Words{"--batch_size", "1"});
  output_of(job.teacher("batch") + Words{"--batch_size", "3"});
  output_of(job.teacher("two"), "", "export RANK=0 WORLD_SIZE=2");
  output_of(job.teacher("two"), "", "export SLURM_PROCID=1 SLURM_NTASKS=2");
  REQUIRE(job.texts("solo").size() == 5);
  CHECK(job.texts("batch") == job.texts("solo"));
  CHECK(job.texts("two", 2) == job.texts("solo"));
  const json row = read_json_lines(job.file("solo"))[3];
  CHECK((row["answer"] == 3 && row["student_text"].get<std::string>().empty() && row["meta"]["truncated"] == true &&
         row["meta"]["settings"]["top_k"] == 20));

  const auto student = [&](const std::string& out) {
    return Words{"student",  "--model_name", tiny_model("qwen3"), "--dtype", "float32",
                 "--method", "adakv",        "--mem_len",         "8",       "--student_decode_tokens",
                 "6",        "--out_jsonl",  job.folder / out};
  };
  output_of(student("one_student") + Words{"--data", job.file("solo")});
  for (const char* const rank : {"0", "1"}) {
    output_of(student("students") +
              Words{"--data", job.file("two", 1), job.file("two", 0), "--rank", rank, "--world_size", "2"});
  }
  CHECK(job.texts("students", 2, "student_text") == job.texts("one_student", 1, "student_text"));
  const json score = json::parse(output_of({"score", job.file("students", 0), job.file("students", 1), "--json"}));
  CHECK((score["method"] == "adakv" && score["mem_len"] == 8 && score["graded"] == 5));
}

TEST_CASE("a run resumes after a cut-off line or a full disk, and refuses other settings") {
  const Job job;
  output_of(job.teacher("whole"));
  const std::string whole = read_bytes(job.file("whole"));
  for (const size_t size : {size_t{9}, whole.find('\n') + 1, whole.size() / 2, whole.size() - 1}) {
    write_bytes(job.file("cut"), whole.substr(0, size));
    output_of(job.teacher("cut"));
    CHECK(job.texts("cut") == job.texts("whole"));
  }
  CHECK(run_program(job.teacher("full"), "", "ulimit -f 4").status == 1);
  CHECK(job.texts("full").size() < 5);
  output_of(job.teacher("full"));
  CHECK(job.texts("full") == job.texts("whole"));

  check_refused(job.teacher("whole") + Words{"--seed", "1"}, "seed was 0");
  check_refused(job.teacher("whole") + Words{"--rank", "1", "--world_size", "2"}, "world size was 1");
  write_bytes(job.folder / "data.jsonl", R"({"problem": "Another"})");
  check_refused(job.teacher("whole"), "not the same");
  CHECK(read_bytes(job.file("whole")) == whole);
}

TEST_CASE("the data is checked before the model loads") {
  const Job job;
  write_bytes(job.folder / "data.jsonl", "{\"problem\": \"x\"}\n{}\n");
  check_refused(
      {"teacher", "--data", job.folder / "data.jsonl", "--model", "/no/model", "--out_jsonl", job.folder / "out"},
      "line 2");
  CHECK_FALSE(exists(job.file("out")));
}

TEST_CASE("score takes the rows about one context, patient or problem as one cluster") {
  const std::string shared = GENERATE("context", "Patient Note", "problem");
  const TemporaryFolder folder;
  std::string lines;
  for (int i = 0; i < 80; ++i) {
    const bool is_right = i < 40 || i % 10 < 8;
    json row{{"think", ""}, {"answer", 1}, {"student_text", is_right ? "1" : "2"}, {shared, std::to_string(i % 10)}};
    row["meta"] = {{"method", i < 40 ? "full" : "knorm"}, {"row", i % 40}};
    if (shared != "problem") row["question"] = fmt::format("Question {}?", i % 40);
    lines += row.dump() + "\n";
  }
  write_bytes(folder / "rows.jsonl", lines);
  write_bytes(folder / "printed", output_of({"score", folder / "rows.jsonl", "--json"}));
  const json score = read_json_lines(folder / "printed").at(1);
  // Wilson's for 8 of 10, and Bonett and Price's for 2 losses in 10: −2 / 12 + z √((4 / 12 − (2 / 12)²) / 12).
  CHECK_THAT(score["accuracy_low"].get<double>(), Catch::Matchers::WithinAbs(0.4902, 1e-4));
  CHECK_THAT(score["accuracy_change_high"].get<double>(), Catch::Matchers::WithinAbs(0.1461, 1e-4));
}

TEST_CASE("score shows which replies are undecided, and does not count them as right") {
  const TemporaryFolder folder;
  write_bytes(folder / "rows.csv", "think,student_text,answer\nt,It is 5 or 7.,7\nt,7,7\n");
  const json score = json::parse(output_of({"score", folder / "rows.csv", "--json"}));
  CHECK((score["undecided"] == 1 && score["graded"] == 2 && score["accuracy"] == 0.5));
  CHECK(read_json(folder / "grades.json").at(0).at("grade").is_null());
  CHECK(output_of({"score", folder / "rows.csv"}).find("undecided") != std::string::npos);
  CHECK(read_bytes(folder / "scores.html").find("undecided: 5 | 7") != std::string::npos);
}

TEST_CASE("score gives Wilson's interval, and writes the official graders' input") {
  const TemporaryFolder folder;
  std::string lines;
  for (int i = 0; i < 10; ++i) {
    const json row{{"think", ""}, {"problem", std::to_string(i)}, {"answer", 1}, {"student_text", i < 8 ? "1" : "2"}};
    lines += row.dump() + "\n";
  }
  write_bytes(folder / "math.jsonl", lines);
  const json score = json::parse(output_of({"score", folder / "math.jsonl", "--json"}));
  CHECK(score["accuracy"] == 0.8);
  CHECK_THAT(score["accuracy_low"].get<double>(), Catch::Matchers::WithinAbs(0.4902, 1e-4));
  CHECK_THAT(score["accuracy_high"].get<double>(), Catch::Matchers::WithinAbs(0.9433, 1e-4));

  const auto grader_input = [&](const json& row) {
    write_bytes(folder / "rows.jsonl", row.dump());
    return read_json(
        json::parse(output_of({"score", folder / "rows.jsonl", "--json"}))["grader_input"].get<std::string>());
  };
  CHECK(
      grader_input(
          {{"think", ""}, {"key", 7}, {"prompt", "Say hi"}, {"instruction_id_list", {"a"}}, {"student_text", "hi"}}) ==
      json{{"key", 7}, {"prompt", "Say hi"}, {"response", "hi"}});
  CHECK(grader_input({{"think", ""},
                      {"question_id", "q"},
                      {"question_content", "Sort"},
                      {"student_text", "So:\n```python\npass\n```"}}) ==
        json::parse(R"([{"question_id": "q", "code_list": ["pass\n"]}])"));
}
