#include "sweep/sweep_runs.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("eval solves the teacher's problems as a greedy teacher does, under a decoding press") {
  const Sweep sweep;
  const std::string data =
      sweep.file("gsm8k.jsonl", R"({"question": "What is 6 times 12?", "answer": "So.\n#### 72"})");
  const std::string spec = "decoding(h2o, target_size=6, compression_interval=4)";
  const Outcome outcome = sweep.run({"--data", data, "--press", spec, "--keep-prompt", "--max-new-tokens", "20"});
  CHECK_THAT(outcome.err, ContainsSubstring("solved as math problems") && ContainsSubstring("hit the token limit"));

  Row taught;
  run_teacher(tiny(), read_problems(data, ""),
              {.generate = {.max_new_tokens = 20}, .press = make_press(spec), .keep_prompt = true},
              [&](const Row& row, std::span<const std::string> /*warnings*/) { taught = row; });
  // 19 tokens were fed, so 3 came after the last compression.
  CHECK(taught.meta.kept_per_head == static_cast<double>(taught.meta.prompt_tokens + 6 + 3));
  const json line = sweep.lines().at(1);
  CHECK(Catch::trim(line["text"].get<std::string>()) == taught.think);
  CHECK((line["kl"] > 0 && sweep.results().at(0)["hit_token_limit"] == 1));
  CHECK(line["context_tokens"] == sweep.lines().at(0)["context_tokens"]);
  CHECK_THAT(sweep.run({"--data", data, "--press", "knorm(budget=9)", "--keep-prompt", "--max-new-tokens", "20"}).err,
             ContainsSubstring("compresses only the problem"));
}

TEST_CASE("lines whose press scored the protected prompt too are not resumed, and others are") {
  const bool keeps_prompt = GENERATE(true, false);
  const Sweep sweep;
  Words flags{"--data",           sweep.file("rows.jsonl", R"({"problem": "What is 6 times 12?", "answer": 72})"),
              "--mode",           "math",
              "--press",          "decoding(tova, target_size=6, compression_interval=4)",
              "--max-new-tokens", "9"};
  if (keeps_prompt) flags.emplace_back("--keep-prompt");
  sweep.run(flags);
  const std::string lines = read_bytes(sweep.folder / "out/samples.jsonl");
  sweep.run(flags);

  json settings = read_json(sweep.folder / "out/settings.json");
  REQUIRE(settings["digests"].value("protection", "") == (keeps_prompt ? "span" : ""));
  settings["digests"].erase("protection");
  sweep.file("out/settings.json", settings.dump());
  if (keeps_prompt) {
    sweep.refuses(flags, "an earlier kvpress let the press score the protected prompt too");
    CHECK(read_json(sweep.folder / "out/settings.json") == settings);
  } else {
    sweep.run(flags);
  }
  CHECK(read_bytes(sweep.folder / "out/samples.jsonl") == lines);
}

TEST_CASE("eval grades problems by their set's own rules") {
  struct Case {
    json fields;
    std::string reply;
    bool is_cut;
    double score;
  };
  const json math{{"question", "How many?"}, {"answer", "Add 3 and 69.\n#### 72"}};
  const json dose{{"Patient Note", "Aged 50"}, {"Question", "Dose?"},    {"Ground Truth Answer", "25"},
                  {"Output Type", "decimal"},  {"Lower Limit", "23.75"}, {"Upper Limit", "26.25"}};
  const json choice{{"question", "Which?"}, {"options", {{"A", "cat"}, {"B", "dog"}}}, {"label", "B"}};
  const std::vector<Case> cases{{math, R"(So \boxed{\frac{144}{2}})", false, 1},
                                {math, "Not 72: the answer is 3.", false, 0},
                                {math, "So we get 72", false, 1},
                                {math, "So we get 72", true, 0},
                                {math, R"(\boxed{72}, and again 7)", true, 1},
                                {dose, R"(\boxed{26})", false, 1},
                                {dose, R"(\boxed{27})", false, 0},
                                {choice, "A dog, so the answer is (B).", false, 1}};
  std::vector<json> rows;
  std::ranges::transform(cases, std::back_inserter(rows), &Case::fields);
  const Sweep sweep;
  const Words flags{"--data", sweep.file("rows.jsonl", as_lines(rows)), "--max-new-tokens", "1"};
  sweep.run(flags);
  std::vector<json> lines = sweep.lines();
  for (json& line : lines)
    line.update({{"text", cases.at(line["sample"]).reply}, {"hit_token_limit", cases.at(line["sample"]).is_cut}});
  sweep.file("out/samples.jsonl", as_lines(lines));
  sweep.run(flags);
  for (const json& line : sweep.lines()) {
    CAPTURE(line);
    CHECK(line["score"] == cases.at(line["sample"]).score);
  }
  CHECK(sweep.lines().at(1)["extracted"] == "3");
}

TEST_CASE("eval refuses problems that it cannot grade") {
  const Sweep sweep;
  const auto refuses = [&](const std::string& row, const char* cause) {
    sweep.refuses({"--data", sweep.file("rows.jsonl", row)}, cause);
  };
  refuses(R"({"problem": "Why?"})", "line 1: the answer is missing");
  refuses(as_lines({{{"problem", ""}, {"answer", 1}}, {{"problem", "Why?"}, {"answer", 2}}}),
          "line 1: the field problem");
  refuses(R"({"key": 1, "prompt": "Say hi", "instruction_id_list": ["a"]})", "only the official grader");
  for (const std::string name : {"passage", "Document", "article", "text"})
    refuses(json{{name, "Rex is a cat."}, {"question", "Who?"}, {"answer", "Rex"}}.dump(), R"(but no "context")");
  sweep.refuses({"--task", "needle", "--mode", "math"}, "--mode is for a file of problems");
}
