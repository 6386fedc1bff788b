#include "support/program.hpp"
#include "support/models.hpp"

using namespace kvpress::test;

namespace {

const std::string handbook = source_dir() / "examples/data/handbook.txt";

/// A prelude that puts the script in the program's place.
std::string through_script() {
  return fmt::format("shift; set -- '{}' \"$@\"", (source_dir() / "scripts/pretend-gpu").string());
}

std::string pretending(const Words& arguments) { return output_of(arguments, "", through_script()); }

}  // namespace

TEST_CASE("the real model answers the README's question through the emulated kernels, with the CPU's tokens",
          "[program]") {
  const Words command{"generate",
                      "--model",
                      real_model_folder(),
                      "--context",
                      handbook,
                      "--press",
                      "compactor",
                      "--compression-ratio",
                      "0.75",
                      "--question",
                      "What is the cat called?",
                      "--max-new-tokens",
                      "20",
                      "--dtype",
                      "float32",
                      "--json"};
  const json expected = json::parse(output_of(command + Words{"--device", "cpu"}))["answers"][0];
  const json got = json::parse(pretending(command + Words{"--device", "cuda"}))["answers"][0];
  CHECK(got["token_ids"] == expected["token_ids"]);
  CHECK(max_difference(got["logprobs"].get<std::vector<float>>(), expected["logprobs"].get<std::vector<float>>()) <
        5e-3);
  CHECK_THAT(got["text"], Catch::Matchers::ContainsSubstring("Biscuit"));
}

TEST_CASE("the real model answers it from a fitted cache in bfloat16, through flash attention", "[program]") {
  const TemporaryFolder folder;
  write_bytes(folder / "context", read_bytes(handbook).substr(0, 2100));  // Up to the cat, as the emulator is slow
  const std::string answer =
      pretending({"--counts", folder / "counts", "generate", "--model", real_model_folder(), "--context",
                  folder / "context", "--press", "auto(shrink=8)", "--question", "What is the cat called?",
                  "--max-new-tokens", "20", "--dtype", "bfloat16", "--device", "cuda"});
  CHECK_THAT(answer, Catch::Matchers::ContainsSubstring("Biscuit"));
  CHECK(read_json(folder / "counts")["flash_calls"] > 0);
}

TEST_CASE("doctor names a GPU that cannot load the kernels", "[program]") {
  const Outcome outcome =
      run_program({"doctor", "--device", "cuda"}, "", "export PRETEND_GPU_FAULT=too_old; " + through_script());
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.out, Catch::Matchers::ContainsSubstring("FAILED: no kernel image"));
}

TEST_CASE("a model spreads over two GPUs with --device-map auto, and --counts gets the totals", "[program]") {
  const TemporaryFolder folder;
  write_bytes(folder / "context", read_bytes(handbook).substr(0, 300));
  const Words command{"generate",
                      "--model",
                      tiny_model("qwen3"),
                      "--context",
                      folder / "context",
                      "--max-new-tokens",
                      "6",
                      "--press",
                      "key_rerotation(" + sample_specs().at("qfilter") + ")",
                      "--budget",
                      "30",
                      "--device-map",
                      "auto"};
  const std::string on_one = pretending(Words{"--counts", folder / "new/one.json"} + command);
  CHECK(pretending(Words{"--gpus=2", "--counts", folder / "two.json"} + command) == on_one);

  const json one = read_json(folder / "new/one.json");
  CHECK(one.size() == 9);
  CHECK((one["to_device_bytes"] > 0 && one["scalar_attention_pairs"] > 0 && one.contains("flash_calls")));
  CHECK((one["syncs"] > 6 && one["allocations"] > 100 && one["to_host_bytes"] >= 1536 * 4 && one["replays"] > 0));
  CHECK(one["attention_shapes"] == 0);
  CHECK(read_json(folder / "two.json")["replays"] == 0);  // A graph stays on one device.
}

TEST_CASE("teacher, student, eval, profile and bench run with --device cuda in bfloat16", "[program]") {
  const TemporaryFolder folder;
  write_bytes(folder / "problems.jsonl", R"({"problem": "2 + 2?", "answer": 4})"
                                         "\n"
                                         R"({"problem": "Half of 90?", "answer": 45})");
  const Words model{"--model", tiny_model("qwen3"), "--dtype", "bfloat16", "--device", "cuda"};
  pretending(Words{"teacher", "--data", folder / "problems.jsonl", "--out_jsonl", folder / "teacher",
                   "--teacher_decode_tokens", "30"} +
             model);
  pretending(Words{"student", "--data", folder / "teacher.rank0.jsonl", "--out_jsonl", folder / "student", "--method",
                   "adakv", "--mem_len", "8", "--student_decode_tokens", "4"} +
             model);
  CHECK(read_json_lines(folder / "student.rank0.jsonl").size() == 2);

  pretending(Words{"eval", "--data", handbook, "--context-tokens", "90", "--max-new-tokens", "4", "--samples", "2",
                   "--press", "snapkv", "--compression-ratio", "0.5", "--out", folder / "eval"} +
             model);
  CHECK(read_json_lines(folder / "eval/results.jsonl").back()["settings"]["device"] == "cuda:0");
  pretending(Words{"profile", "--data", handbook, "--length", "32", "--out", folder / "prototypes"} + model);
  CHECK(exists(folder / "prototypes"));
  const json timed = json::parse(pretending(Words{"bench", "--random-weights", "--context-tokens", "40", "--new-tokens",
                                                  "3", "--batch-size", "2", "--repeats", "1", "--json"} +
                                            model));
  CHECK(timed["decode_step_s"] > 0);
}

TEST_CASE("a local rank picks its GPU", "[program]") {
  const TemporaryFolder folder;
  pretending({"--gpus=2", "eval", "--model", tiny_model("qwen3"), "--data", handbook, "--context-tokens", "90",
              "--max-new-tokens", "2", "--samples", "1", "--device", "cuda", "--local-rank", "1", "--out",
              folder / "eval"});
  CHECK(read_json_lines(folder / "eval/results.jsonl").back()["settings"]["device"] == "cuda:1");
}

TEST_CASE("the script refuses bad flags, and passes on the program's status", "[program]") {
  for (const auto& [arguments, cause] :
       std::vector<std::pair<Words, std::string>>{{{"--gpus", "0", "doctor"}, "--gpus must be"},
                                                  {{"--counts"}, "--counts needs a value"},
                                                  {{"--counts", handbook + "/counts", "doctor"}, "cannot write"},
                                                  {{"--gpus", "2"}, "usage"},
                                                  {{"doctor", "--device", "cuda:1"}, "no CUDA device 1"}}) {
    const Outcome outcome = run_program(arguments, "", through_script());
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, Catch::Matchers::ContainsSubstring(cause));
  }
}
