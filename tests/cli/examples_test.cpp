#include <regex>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::string example_output(const std::string& name, const std::vector<std::string>& arguments = {}) {
  return output_of(arguments, "",
                   fmt::format("shift; set -- '{}' \"$@\"", (binary_dir() / "examples" / name).string()));
}

const std::string short_document = source_dir() / "environment.yml";

}  // namespace

TEST_CASE("the quickstart prints the library's answers to both questions") {
  const Pipeline pipeline = Pipeline::load(tiny_model("qwen3"));
  const Context context = pipeline.compress(read_text_file(short_document), make_press("auto(shrink=8)"));
  const std::string cat = pipeline.answer(context, "\nWhat is the cat called?").text;
  const std::string door = pipeline.answer(context, "\nWhat colour is the door of the generator shed?").text;
  REQUIRE(cat != door);
  CHECK(example_output("quickstart", {tiny_model("qwen3"), short_document}) == cat + "\n" + door + "\n");
}

TEST_CASE("the example's three scorers keep the contract, alone and under two wrappers") {
  CHECK_THAT(example_output("own_press"), Catch::Matchers::Matches(R"((\S+: ok\n){9})"));
}

TEST_CASE("the example's own model evicts about half, and alike through both hooks") {
  const std::string output = example_output("own_model");
  CAPTURE(output);
  std::smatch ratio;
  REQUIRE(std::regex_match(output, ratio, std::regex("evicted (.+); the two ways agree\n")));
  // Half of 300 tokens, and at most the 19 that follow.
  CHECK(std::stod(ratio.str(1)) >= 150.0 / 319 - 1e-5);
  CHECK(std::stod(ratio.str(1)) <= 169.0 / 319 + 1e-5);
}

TEST_CASE("the example's student scores what the commands do, under each method") {
  const TemporaryFolder folder;
  const std::string problems = folder / "problems.jsonl";
  write_bytes(problems, R"({"problem": "What is 2 + 2?", "answer": 4})"
                        "\n"
                        R"({"problem": "What is 2 + 2?", "answer": 91})");
  const Words model{"--model", real_model_folder(), "--decode-tokens", "16"};
  output_of(Words{"teacher", "--data", problems, "--out-jsonl", folder / "traces"} + model);
  const Words student = Words{"student", "--data", folder / "traces.rank0.jsonl", "--mem-len", "8"} + model;
  std::string expected;
  for (const std::string method : {"full", "no_trace", "tail", "snapkv", "streamingllm", "tova", "knorm", "lagkv",
                                   "chunkkv", "adakv", "pyramidkv"}) {
    output_of(student + Words{"--method", method, "--out-jsonl", folder / method});
    const json scores = json::parse(output_of({"score", folder / (method + ".rank0.jsonl"), "--json"}));
    expected += fmt::format("{}: {} of 2\n", method, 2 * scores["accuracy"].get<double>());
  }
  // The traces are sampled, and follow each processor's rounding. Only this method reads none.
  CHECK_THAT(expected, Catch::Matchers::ContainsSubstring("no_trace: 1 of 2"));
  CHECK(example_output("teacher_student", {real_model_folder(), problems, "8", "16"}) == expected);
}

TEST_CASE("the help desk answers both people, and saves its handbook and its chat") {
  const TemporaryFolder folder;
  const std::string output = example_output("helpdesk", {tiny_model("qwen3"), short_document, folder.path()});
  CAPTURE(output);
  const std::regex answer(R"((^|\n)\d+: )");
  CHECK(std::distance(std::sregex_iterator(output.begin(), output.end(), answer), std::sregex_iterator()) == 2);
  CHECK_THAT(output, Catch::Matchers::ContainsSubstring("cancelled after: ") &&
                         !Catch::Matchers::ContainsSubstring("failed: "));
  CHECK((exists(folder / "handbook.safetensors") && exists(folder / "chat.safetensors")));
}
