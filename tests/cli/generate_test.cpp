#include <regex>

#include "support/gguf.hpp"
#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;
using namespace std::string_literals;

namespace {

const Words generate_command{"generate", "--model_name", tiny_model("qwen3"), "--max_new_tokens", "5",
                             "--dtype",  "float32"};
const std::string text = "The harbour log of the fourteenth of March lists many crates of beans and one of tea.";

json generated(const Words& more, const std::string& input = text) {
  return json::parse(output_of(generate_command + Words{"--json"} + more, input));
}

}  // namespace

TEST_CASE("generate prints the library's results as documented JSON") {
  const json result = generated({"--context", "-", "--question", "--a_b", "--question", "[x, y]", "--press", "adakv",
                                 "--compression_ratio=0.5", "--show-kept"});
  const Context context = tiny().compress(text, make_press("adakv", Budget::ratio(0.5)));
  CHECK(result["press"] == context.session.press().spec());
  CHECK(result["cache"]["kept"] == json(context.session.kept()));
  CHECK(result["cache"]["bytes"] == context.session.stats().bytes);
  CHECK(result["cache"]["uncompressed_bytes"] == result["context_tokens"].get<int>() * 3 * 2 * 64 * 2 * 4);
  REQUIRE(result["answers"].size() == 2);
  CHECK(result["answers"][0]["token_ids"] == json(tiny().answer(context, "--a_b", {{5}}).tokens));
  CHECK(result["answers"][1]["text"] == tiny().answer(context, "[x, y]", {{5}}).text);
  CHECK(result["answers"][1]["finish_reason"] == "length");
  for (const char* const key : {"load_s", "prefill_s", "compress_s", "decode_s"}) CHECK(result["timing"][key] > 0);
  CHECK(output_of(generate_command + Words{"--context", "-"}, text) ==
        tiny().answer(tiny().compress(text), "", {{5}}).text + "\n");
}

TEST_CASE("quantized weights and GGUF files give the library's answers") {
  const auto tokens_of = [](const Pipeline& pipeline) {
    return json(pipeline.answer(pipeline.compress(text), "", {{5}}).tokens);
  };
  const Pipeline int4 = Pipeline::load(tiny_model("qwen3"), {.dtype = at::kFloat, .weights = WeightFormat::int4});
  CHECK(generated({"--context", "-", "--weights", "int4"})["answers"][0]["token_ids"] == tokens_of(int4));
  CHECK(tokens_of(int4) != tokens_of(tiny()));

  const Words on_file{"generate", "--model", gguf_file("mixed.gguf"), "--context", "-", "--max-new-tokens", "5"};
  CHECK(json::parse(output_of(on_file + Words{"--json"}, text))["answers"][0]["token_ids"] ==
        tokens_of(Pipeline::load(gguf_file("mixed.gguf"))));
  check_refused(on_file + Words{"--weights", "int8"}, "quantized already", text);
  check_refused(on_file + Words{"--weights", "int3"}, "--weights", text);

  const TemporaryFolder folder;
  copy_file(gguf_file("mixed.gguf"), folder / "model.gguf");
  check_refused({"generate", "--model", folder / "model.gguf", "--context", "-", "--save-cache", folder / "model.gguf"},
                "would overwrite", text);
}

TEST_CASE("generate and chat say what auto chose") {
  const std::string document = read_text_file(source_dir() / "examples/data/handbook.txt").substr(0, 900);
  const Choice choice = tiny().compress(document, make_press("auto(shrink=20)")).session.choices().at(0);
  const Words flags{"--context", "-", "--press", "auto(shrink=20)"};
  CHECK(generated(flags, document)["cache"]["choices"] == json::array({{{"tokens", choice.tokens},
                                                                        {"shrink", choice.shrink()},
                                                                        {"kept", choice.kept},
                                                                        {"cache_dtype", "int4"},
                                                                        {"expected_kl", *choice.expected_kl}}}));
  const auto says_so = Catch::Matchers::ContainsSubstring("as int4: 20.0 times smaller, with an expected KL of");
  CHECK_THAT(run_program(generate_command + flags, document).err, says_so);
  const Words chat{"chat", "--model", tiny_model("qwen3"), "--dtype", "float32", "--max-new-tokens", "2"};
  const TemporaryFolder folder;
  write_bytes(folder / "document", document);
  CHECK_THAT(run_program(chat + Words{"--press", "auto(shrink=20)", "--context", folder / "document"}, "Hi\n").err,
             says_so);
}

TEST_CASE("a context in UTF-16 reads like a clean one") {
  CHECK(generated({"--context", "-"}, "\xFF\xFEh\0i\0"s)["answers"] == generated({"--context", "-"}, "hi")["answers"]);
}

TEST_CASE("a saved cache answers in another process with the same logits") {
  const TemporaryFolder folder;
  const std::string file = folder / "new/cache.safetensors";
  const json first = generated({"--context", "-", "--press", "adakv", "--budget", "9", "--cache-dtype", "int8",
                                "--question", "Why?", "--save-cache", file});
  const json second = generated({"--load-cache", file, "--question", "Why?"});
  CHECK(second["answers"][0]["logprobs"] == first["answers"][0]["logprobs"]);
  CHECK(second["timing"]["prefill_s"] == 0);
  check_refused({"generate", "--model", tiny_model("llama"), "--load-cache", file}, "fingerprint");
  check_refused(generate_command + Words{"--load-cache", file, "--press", "knorm"}, "was saved with");
}

TEST_CASE("bad usage gets one line and status 2") {
  check_refused({}, "subcommand");
  check_refused({"genrate"}, "did you mean 'generate'");
  check_refused({"generate"}, "--model");
  check_refused({"generate", "--model", "nobody/nothing"}, "hf download nobody/nothing");
  for (const auto& [more, cause] : std::vector<std::pair<Words, std::string>>{
           {{"--pres", "knorm"}, "did you mean '--press'"},
           {{"--press", "snapk"}, "did you mean 'snapkv'"},
           {{"--press", "knorm", "--compression-ratio", "1"}, "[0, 1)"},
           {{"--press", "knorm", "--budget", "0"}, "--budget"},
           {{"--budget", "3", "--compression-ratio", "0.5"}, "excludes"},
           {{"--context", "/no/such/file"}, "/no/such/file"},
           {{"--temperature", "-1"}, "temperature"},
           {{"--device", "cuda:99"}, "CUDA"},
           {{"--plugin", tiny_model("qwen3") / "config.json"}, "not a kvpress plugin"}}) {
    check_refused(generate_command + more, cause);
  }
  check_refused(generate_command + Words{"--context", "-"}, "maximum length is 4096", std::string(20'000, '7'));
}

TEST_CASE("a missing model is fetched with the hf client") {
  const TemporaryFolder home;
  write_bytes(home / "hf",
              fmt::format("#!/bin/sh\n[ \"$1 $2\" = 'download owner/tiny' ] || {{ echo 'Error: not found'; exit 1; }}\n"
                          "cd \"$HF_HOME\" && mkdir -p hub/models--owner--tiny && cd hub/models--owner--tiny\n"
                          "mkdir refs snapshots && printf abc > refs/main && cp -r '{}' snapshots/abc\n",
                          tiny_model("qwen3").string()));
  permissions(home / "hf", std::filesystem::perms::owner_all);
  const std::string mocked = fmt::format(
      "export HF_HUB_OFFLINE=0 HF_HUB_CACHE='{0}/hub' HF_HOME='{0}' KVPRESS_HF_PROGRAM='{0}/hf'", home.path().string());
  CHECK(run_program({"generate", "--model", "owner/tiny", "--max-new-tokens", "1"}, "", mocked).status == 0);
  const Outcome unknown = run_program({"generate", "--model", "owner/other"}, "", mocked);
  CHECK((unknown.status == 2 && unknown.err.ends_with("Error: not found\n")));
}

TEST_CASE("a client that obeys only the last --include fetches all that a model needs, and no other file") {
  const TemporaryFolder home;
  copy_model("gemma3_text", home / "published");
  for (const char* const other : {"pytorch_model.bin", "model.gguf", "train.jsonl", "README.md"})
    write_bytes(home / "published" / other, "");
  write_bytes(home / "hf", R"(#!/bin/bash
while (($#)); do [[ $1 == --include ]] && pattern=$2; shift; done
repository=$HF_HUB_CACHE/models--owner--tiny
mkdir -p "$repository"/{refs,snapshots/abc} && printf abc >"$repository/refs/main"
cd "$HF_HOME/published" && cp $pattern "$repository/snapshots/abc"
)");
  permissions(home / "hf", std::filesystem::perms::owner_all);
  const std::string mocked = fmt::format(
      "export HF_HUB_OFFLINE=0 HF_HUB_CACHE='{0}/hub' HF_HOME='{0}' KVPRESS_HF_PROGRAM='{0}/hf'", home.path().string());
  CHECK(run_program({"generate", "--model", "owner/tiny", "--max-new-tokens", "1"}, "", mocked).status == 0);
  for (const auto& file : std::filesystem::directory_iterator(home / "published")) {
    const std::filesystem::path name = file.path().filename();
    CAPTURE(name);
    CHECK(exists(home / "hub/models--owner--tiny/snapshots/abc" / name) == exists(tiny_model("gemma3_text") / name));
  }
}

TEST_CASE("hf runs only if a file is missing, and kvpress itself writes nothing into the cache") {
  const TemporaryFolder home;
  const std::filesystem::path repository = home / "hub/models--owner--tiny";
  write_bytes(repository / "refs/main", "abc");
  create_directories(repository / "snapshots");
  copy_model("gemma3_text", repository / "snapshots/abc");
  remove(repository / "snapshots/abc/chat_template.jinja");
  write_bytes(home / "hf", "#!/bin/sh\necho \"$1 $2\" >> \"$HF_HUB_CACHE/../calls\"\n");
  permissions(home / "hf", std::filesystem::perms::owner_all);
  const auto generate = [&] {
    return run_program({"generate", "--model", "owner/tiny", "--max-new-tokens", "1"}, "",
                       fmt::format("export HF_HUB_OFFLINE=0 HF_HUB_CACHE='{0}/hub' KVPRESS_HF_PROGRAM='{0}/hf'",
                                   home.path().string()));
  };
  CHECK(generate().status == 0);
  CHECK(!exists(home / "calls"));

  write_bytes(repository / "trees/abc.json", R"({"format_version": 1, "files": {"chat_template.jinja": {}}})");
  const auto count_files = [&] {
    return std::ranges::distance(std::filesystem::recursive_directory_iterator(repository));
  };
  const auto before = count_files();
  const Outcome outcome = generate();
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, Catch::Matchers::ContainsSubstring("has no chat_template.jinja, even after a download"));
  CHECK(read_bytes(home / "calls") == "download owner/tiny\n");
  CHECK(count_files() == before);
}

TEST_CASE("bench gives a line for each press and ratio") {
  const TemporaryFolder folder;
  write_bytes(folder / "lines",
              output_of({"bench", "--model", tiny_model("llama"), "--context-tokens", "900", "--new-tokens", "3",
                         "--batch-size", "2", "--press", "none", "--press", "adakv(snapkv)", "--compression-ratio",
                         "0.5", "0.75", "--repeats", "1", "--json"}));
  const std::vector<json> lines = read_json_lines(folder / "lines");
  REQUIRE(lines.size() == 4);
  CHECK((lines[3]["press"] == "adakv(snapkv)" && lines[3]["compression_ratio"] == 0.75));
  CHECK(lines[3]["cache_bytes"].get<double>() < 0.3 * lines[0]["cache_bytes"].get<double>());
  for (const char* const key : {"prefill_tok_s", "compress_s", "decode_tok_s"}) CHECK(lines[3][key] > 0);
}

TEST_CASE("bench times a question of each given length") {
  const std::vector<std::string> bench{"bench",     "--model", tiny_model("llama"), "--context-tokens", "90",
                                       "--repeats", "2"};
  const TemporaryFolder folder;
  write_bytes(folder / "lines", output_of(bench + std::vector<std::string>{"--question-tokens", "1,40", "--json"}));
  const std::vector<json> lines = read_json_lines(folder / "lines");
  REQUIRE(lines.size() == 2);
  CHECK((lines[0]["question_tokens"] == 1 && lines[1]["question_tokens"] == 40));
  CHECK((lines[0]["question_s"] > 0 && lines[1]["question_s"] > 0));
  const json without = json::parse(output_of(bench + std::vector<std::string>{"--json"}));
  CHECK((!without.contains("question_s") && without["final_cache_bytes"] == lines[0]["final_cache_bytes"]));
  CHECK_THAT(output_of(bench + std::vector<std::string>{"--question-tokens", "7"}),
             Catch::Matchers::ContainsSubstring("question of 7"));
  check_refused(bench + std::vector<std::string>{"--question-tokens", "0"}, "--question-tokens");
  check_refused(bench + std::vector<std::string>{"--question-tokens", "900000"}, "90 + 900000 tokens are beyond");
}

TEST_CASE("presses lists parameters, and doctor passes") {
  CHECK_THAT(output_of({"presses"}), Catch::Matchers::ContainsSubstring("alpha_safeguard=0.2"));
  CHECK_THAT(output_of({"doctor"}), Catch::Matchers::ContainsSubstring("decode attention"));
}

TEST_CASE("the demo's uncompressed model finds every fact") {
  const std::string table = output_of({"demo", "--model", real_model_folder()});
  for (const std::string fact : {"Biscuit", "Thursday", "yellow"}) {
    CAPTURE(table, fact);
    CHECK(std::regex_search(table, std::regex("\n *none .*" + fact)));
  }
}
