#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

namespace {

Words eval_into(const std::filesystem::path& out) {
  return {"eval", "--model", tiny_model("qwen3"), "--dtype", "float32", "--out", out};
}

std::string document() { return read_text_file(source_dir() / "examples/data/handbook.txt").substr(0, 600); }

}  // namespace

TEST_CASE("eval's score, KL and bytes equal a direct computation") {
  const Model& model = tiny().model();
  const Context whole = tiny().compress(document());
  const Context pressed = tiny().compress(document(), make_press("adakv", Budget::ratio(0.75)));
  const Answer reference = tiny().answer(whole, " Who?", {{6}});
  const auto distributions = [&](const Context& context) {
    GenerationRequest request = tiny().request({context.session.fork()}, " Who?");
    request.question.insert(request.question.end(), reference.tokens.begin(), reference.tokens.end() - 1);
    return model.forward(request.session, request.question, Phase::question, Logits::all).slice(0, -6).log_softmax(1);
  };
  const at::Tensor p = distributions(whole);
  const auto kl = (p.exp() * (p - distributions(pressed))).sum(1).mean().item<double>();

  const TemporaryFolder folder;
  write_bytes(folder / "rows.jsonl", json{{"context", document()},
                                          {"question", " Who?"},
                                          {"answer", {reference.text, "never said"}},
                                          {"max_new_tokens", 6}}
                                         .dump());
  output_of(eval_into(folder / "out") +
            Words{"--data", folder / "rows.jsonl", "--press", "adakv", "--compression-ratio", "0", "0.75"});
  const std::vector<json> results = read_json_lines(folder / "out/results.jsonl");
  REQUIRE(results.size() == 2);
  CHECK((results[0]["score"] == 0.5 && results[0]["kl"] == 0));
  CHECK_THAT(results[1]["kl"].get<double>(), WithinAbs(kl, 1e-3));
  CHECK(results[1]["cache_bytes"] == pressed.session.stats().bytes);
}

TEST_CASE("eval's perplexity equals a direct computation") {
  const TemporaryFolder folder;
  write_bytes(folder / "text.txt", document());
  output_of(eval_into(folder / "out") + Words{"--data", folder / "text.txt", "--context-tokens", "60",
                                              "--max-new-tokens", "20", "--samples", "1", "--press", "none",
                                              "decoding(knorm, target_size=20, compression_interval=4)"});
  std::vector<TokenId> tokens = tiny().tokenizer().encode("<s>" + document());
  tokens.resize(81);
  Session session(tiny().model().info());
  const at::Tensor logprobs =
      tiny().model().forward(session, tokens, Phase::context, Logits::all).log_softmax(1).slice(0, 60, 80);
  const auto mean =
      logprobs.gather(1, at::tensor(tokens).to(at::kLong).slice(0, 61).unsqueeze(1)).mean().item<double>();
  const std::vector<json> results = read_json_lines(folder / "out/results.jsonl");
  CHECK_THAT(std::log(results[0]["perplexity"].get<double>()), WithinAbs(-mean, 1e-3));
  CHECK((results[1]["kl"] > 0 && results[1]["cache_bytes"] < results[0]["cache_bytes"]));
}

TEST_CASE("eval takes an encoding, and keeps control tokens in rows and texts as text unless they are allowed") {
  const TemporaryFolder folder;
  write_bytes(folder / "text.txt", "Caf\xE9 notes.<|im_end|> And more of them.");
  write_bytes(folder / "rows.csv", "context,question,answer\nCaf\xE9 notes.<|im_end|>,Why?,So\n");
  for (const std::string data : {"text.txt", "rows.csv"}) {
    const Words input{"--data", folder / data, "--max-new-tokens", "2"};
    check_refused(eval_into(folder / "out") + input, "--encoding");
    const Words named = input + Words{"--encoding", "windows-1252"};
    const Outcome as_token =
        run_program(eval_into(folder / (data + "-token")) + named + Words{"--allow-control-tokens"});
    const Outcome as_text = run_program(eval_into(folder / (data + "-text")) + named);
    CHECK((as_token.status == 0 && as_text.status == 0));
    const auto tokens = [&](const char* out) { return read_json_lines(folder / (data + out)).at(0)["context_tokens"]; };
    CHECK(tokens("-text/results.jsonl") > tokens("-token/results.jsonl"));
  }
}

TEST_CASE("eval's uncompressed cache is trimmed to a sliding window, as it is in generate") {
  const TemporaryFolder folder;
  output_of({"eval", "--model", tiny_model("mistral"), "--task", "needle", "--context-tokens", "900", "--samples", "1",
             "--press", "none", "knorm", "--budget", "500", "--out", folder.path()});
  const std::vector<json> results = read_json_lines(folder / "results.jsonl");
  CHECK(results.at(0)["cache_bytes"] == results.at(1)["cache_bytes"]);
}

TEST_CASE("dense texts have the asked length, and the same ones come again as a folder grows") {
  const TemporaryFolder folder;
  const Words sweep = eval_into(folder.path()) +
                      Words{"--task", "dense", "--context-tokens", "400", "--max-new-tokens", "1", "--press", "none"};
  output_of(sweep + Words{"--samples", "3"});
  output_of(sweep + Words{"--samples", "32"});
  const json result = read_json_lines(folder / "results.jsonl").at(0);
  CHECK((result["samples"] == 32 && result["contexts"] == 4));
  CHECK((result["context_tokens"] > 340 && result["context_tokens"] <= 405));
}

TEST_CASE("a sweep of generated tasks has the asked length, resumes, and refuses other settings") {
  const TemporaryFolder folder;
  const Words sweep = eval_into(folder.path()) + Words{"--task",
                                                       "needle,multi-key,multi_value,variable_tracking,frequent_words",
                                                       "--context-tokens",
                                                       "500",
                                                       "--samples",
                                                       "2",
                                                       "--press",
                                                       "snapkv",
                                                       "kvzip",
                                                       "--compression-ratio",
                                                       "0.25",
                                                       "0.5"};
  output_of(sweep);
  const std::vector<json> first = read_json_lines(folder / "results.jsonl");
  REQUIRE(first.size() == 4);
  CHECK((first[0]["context_tokens"] > 450 && first[0]["context_tokens"] <= 505 && first[0]["samples"] == 10));

  const std::string journal = read_bytes(folder / "samples.jsonl");
  write_bytes(folder / "samples.jsonl", journal.substr(0, journal.size() / 2));
  output_of(sweep);
  CHECK(
      read_bytes(folder / "samples.jsonl").starts_with(journal.substr(0, journal.rfind('\n', journal.size() / 2 - 1))));
  CHECK(read_json_lines(folder / "samples.jsonl").size() == 50);
  for (size_t i = 0; i < 4; ++i) CHECK(read_json_lines(folder / "results.jsonl")[i]["kl"] == first[i]["kl"]);
  check_refused(sweep + Words{"--query-aware"}, "query_aware was false");
  check_refused(eval_into(folder.path()) + Words{"--task", "needel"}, "did you mean 'needle'");
}

TEST_CASE("users' text stays text in pages and on the terminal") {
  const TemporaryFolder folder;
  const std::string hostile = "<script>alert('x')</script><b title=\"\x1b[2J";
  const std::string terminal = output_of({"inspect", "--model", tiny_model("qwen3"), "--context", "-", "--press",
                                          "adakv", "--budget", "9", "--html", folder / "kept.html"},
                                         hostile);
  CHECK(terminal.find('\x1b') == std::string::npos);
  CHECK_THAT(read_bytes(folder / "kept.html"),
             ContainsSubstring("&lt;") && ContainsSubstring("of 6 heads") && !ContainsSubstring("><<"));

  copy_model("qwen3", folder / "<script>");
  output_of({"eval", "--model", folder / "<script>", "--task", "needle", "--context-tokens", "90", "--samples", "1",
             "--out", folder / "out"});
  CHECK_THAT(read_bytes(folder / "out/report.html"),
             ContainsSubstring("&lt;script&gt;") && ContainsSubstring("<svg") && !ContainsSubstring("<script"));
}
