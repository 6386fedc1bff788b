#include "support/problems.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

namespace {

struct Students {
  TemporaryFolder folder;

  Students() {
    const std::string handbook = read_text_file(source_dir() / "examples/data/handbook.txt");
    std::vector<json> traces;
    traces.reserve(3);
    for (size_t i = 0; i < 3; ++i)
      traces.push_back({{"problem", "Why?"}, {"answer", i}, {"think", handbook.substr(200 * i, 150 + 20 * i)}});
    write_bytes(folder / "traces.jsonl", as_lines(traces));
  }

  Words command(const std::string& out, const Words& flags) const {
    return Words{"student",
                 "--model",
                 tiny_model("qwen3"),
                 "--dtype",
                 "float32",
                 "--data",
                 folder / "traces.jsonl",
                 "--decode-tokens",
                 "6",
                 "--out-jsonl",
                 folder / out} +
           flags;
  }

  /// By method, budget and row, each of which must come once.
  std::map<json, json> answers(const std::string& out) const {
    std::map<json, json> all;
    for (const json& row : read_json_lines(folder / (out + ".rank0.jsonl"))) {
      const json& meta = row["meta"];
      const json answer{row["student_text"], meta["kept_per_head"], meta["settings"]};
      CHECK(all.emplace(json{meta["method"], meta["mem_len"], meta["row"]}, answer).second);
    }
    return all;
  }
};

/// A student's rows, which are right in [first, end).
std::string graded_rows(const std::string& method, int mem_len, int first, int end, int rows = 40,
                        const json& settings = json::object()) {
  std::string lines;
  for (int row = rows - 1; row >= 0; --row) {
    const json meta{{"role", "student"},   {"row", row},         {"method", method},
                    {"mem_len", mem_len},  {"kept_per_head", 9}, {"finish_reason", row < first ? "length" : "stop"},
                    {"settings", settings}};
    lines += json{{"problem", fmt::format("<b>Problem {}.", row)},
                  {"think", "<img src=x>"},
                  {"answer", 7},
                  {"student_text", row >= first && row < end ? R"(\boxed{7})" : R"(</div><script>\boxed{8})"},
                  {"meta", meta}}
                 .dump() +
             "\n";
  }
  return lines;
}

}  // namespace

TEST_CASE("a sweep of students gives what each method and budget gives alone") {
  const Words shared = GENERATE(Words{}, Words{"--cache-dtype", "int8", "--compress-prompt-kv"});
  const Students students;
  const Words methods{"tail", "adakv", "h2o", "kvzip", "random"};
  output_of(
      students.command("sweep", shared + Words{"--mem-len", "8", "20", "--method", "full", "no_trace"} + methods));
  std::map<json, json> alone;
  const auto run_alone = [&](const std::string& out, const Words& flags) {
    output_of(students.command(out, shared + flags));
    alone.merge(students.answers(out));
  };
  for (const char* const control : {"full", "no_trace"}) run_alone(control, {"--method", control});
  for (const std::string& method : methods) {
    for (const char* const mem_len : {"8", "20"})
      run_alone(method + mem_len, {"--method", method, "--mem-len", mem_len});
  }
  CHECK(alone.size() == 36);
  CHECK(students.answers("sweep") == alone);
}

TEST_CASE("a sweep of students resumes, takes more methods, and loses none") {
  const Students students;
  const Words all{"--method", "full", "snapkv", "tova", "--mem-len", "8", "20"};
  output_of(students.command("whole", all));
  const std::string whole = read_bytes(students.folder / "whole.rank0.jsonl");
  write_bytes(students.folder / "cut.rank0.jsonl", whole.substr(0, whole.size() / 2));
  output_of(students.command("cut", all));
  CHECK(students.answers("cut") == students.answers("whole"));

  output_of(students.command("grown", {"--method", "tova", "--mem-len", "20"}));
  output_of(students.command("grown", all));
  CHECK(students.answers("grown") == students.answers("whole"));
  check_refused(students.command("whole", {"--method", "full", "snapkv", "--mem-len", "8", "20"}), "tova");
  check_refused(students.command("other", {"--method", "full", "snapkv"}), "snapkv needs --mem-len");
  CHECK(read_bytes(students.folder / "whole.rank0.jsonl") == whole);
}

TEST_CASE("a sweep of students goes on from a control that ran alone with a budget") {
  const char* const control = GENERATE("full", "no_trace");
  const Students students;
  output_of(students.command("grown", {"--method", control, "--mem-len", "8"}));
  const std::string rows = read_bytes(students.folder / "grown.rank0.jsonl");
  write_bytes(students.folder / "grown.rank0.jsonl", rows.substr(0, rows.find('\n') + 1));
  output_of(students.command("grown", {"--method", control, "tail", "--mem-len", "8"}));
  const std::map<json, json> answers = students.answers("grown");
  CHECK(answers.size() == 6);
  for (const auto& entry : answers) CHECK(entry.first.at(1) == 8);
}

TEST_CASE("score finds the baseline with a compressed prompt too, but not in another model's rows") {
  const auto change_of = [](const json& own_settings, const json& full_settings) {
    const TemporaryFolder folder;
    write_bytes(folder / "knorm.jsonl", graded_rows("knorm", 8, 0, 1, 2, own_settings));
    write_bytes(folder / "full.jsonl", graded_rows("full", 0, 0, 2, 2, full_settings));
    const std::string lines = output_of({"score", folder / "knorm.jsonl", folder / "full.jsonl", "--json"});
    return json::parse(lines.substr(lines.find('\n'))).value("accuracy_change", json());
  };
  const json with_prompt{{"compress_prompt_kv", true}};
  CHECK(change_of(with_prompt, with_prompt) == -0.5);
  CHECK(change_of(with_prompt, json::object()) == -0.5);
  CHECK(change_of({{"model", "small"}}, {{"model", "large"}}).is_null());
  const auto model = [](const char* path, const char* weights) {
    return json{{"model", path}, {"digests", {{"weights", weights}}}};
  };
  CHECK(change_of(model("here", "a"), model("moved", "a")) == -0.5);
  CHECK(change_of(model("here", "a"), model("here", "b")).is_null());
}

TEST_CASE("score overwrites no input that is named like one of its own files") {
  const char* const name = GENERATE("grades.json", "scores.html", "accuracy.svg");
  const TemporaryFolder folder;
  const std::string rows = graded_rows("full", 0, 0, 1, 2);
  write_bytes(folder / "rows.jsonl", rows);
  create_hard_link(folder / "rows.jsonl", folder / name);
  CHECK_THAT(run_program({"score", folder / "rows.jsonl"}).err, ContainsSubstring("would overwrite the input"));
  CHECK(read_bytes(folder / name) == rows);
}

TEST_CASE("score pairs each method with the baseline, on the rows that both have") {
  const TemporaryFolder folder;
  write_bytes(folder / "rows.jsonl", graded_rows("knorm", 8, 12, 32) + graded_rows("full", 0, 0, 30) +
                                         graded_rows("tail", 8, 0, 10, 20) + graded_rows("tail", 16, 0, 30));
  const auto scores = [&](const Words& flags) {
    std::istringstream lines(output_of(Words{"score", folder / "rows.jsonl", "--json"} + flags));
    std::map<std::string, json> by_name;
    for (std::string line; std::getline(lines, line);) {
      const json score = json::parse(line);
      by_name[score["method"].get<std::string>() + score["mem_len"].dump()] = score;
    }
    return by_name;
  };
  const auto from_full = scores({});
  const json& knorm = from_full.at("knorm8");
  // 2 gains and 12 losses in 40, by Bonett and Price.
  CHECK_THAT(knorm["accuracy_change_low"].get<double>(), WithinAbs(-0.41031, 1e-4));
  CHECK_THAT(knorm["accuracy_change_high"].get<double>(), WithinAbs(-0.06588, 1e-4));
  CHECK((knorm["accuracy_change"] == -0.25 && knorm["baseline"] == "full" && knorm["hit_token_limit"] == 12));
  CHECK((from_full.at("tail8")["paired_rows"] == 20 && from_full.at("tail8")["accuracy_change"] == -0.5));
  CHECK(!from_full.at("full0").contains("accuracy_change"));

  const json from_tail = scores({"--baseline", "tail"}).at("knorm8");
  CHECK((from_tail["baseline"] == "tail at 8" && from_tail["accuracy_change"] == -0.1));
  check_refused({"score", folder / "rows.jsonl", "--baseline", "tova"}, "no rows of the baseline tova");
}

TEST_CASE("score writes a page, a chart and each row's grade, in which users' text stays text") {
  const TemporaryFolder folder;
  write_bytes(folder / "rows.jsonl", graded_rows("<u>mine", 8, 0, 3, 5) + graded_rows("full", 0, 0, 4, 5));
  const std::string table = output_of({"score", folder / "rows.jsonl"});
  const std::string page = read_bytes(folder / "scores.html");
  for (const char* const markup : {"<script", "<img", "<u>", "<b>Problem"})
    CHECK_THAT(page, !ContainsSubstring(markup));
  CHECK_THAT(page, ContainsSubstring("&lt;script&gt;") && ContainsSubstring("wrong: 8"));
  CHECK(page.find("Problem 3.") < page.find("Problem 0."));
  CHECK_THAT(read_bytes(folder / "accuracy.svg"),
             ContainsSubstring(R"(class="bar")") && ContainsSubstring("&lt;u&gt;mine") && ContainsSubstring(">full<"));

  const json grades = read_json(folder / "grades.json");
  CHECK(grades.size() == 10);
  for (const json& grade : grades) {
    const bool is_right = grade["row"] < (grade["method"] == "full" ? 4 : 3);
    CHECK((grade["grade"] == (is_right ? 1 : 0) && grade["extracted"] == (is_right ? "7" : "8")));
  }
  CHECK(output_of({"score", folder / "accuracy.svg", folder / "grades.json", folder / "rows.jsonl",
                   folder / "scores.html"}) == table);
}
