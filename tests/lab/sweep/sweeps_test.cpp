#include <kvpress/core/safetensors.hpp>

#include "sweep/sweep_runs.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

namespace {

std::string handbook_part(size_t first, size_t size) {
  return read_text_file(source_dir() / "examples/data/handbook.txt").substr(first, size);
}

/// They take turns between two contexts. Some questions and answers are longer than one forced step.
std::vector<json> interleaved_questions() {
  std::vector<json> rows;
  for (size_t i = 0; i < 8; ++i) {
    rows.push_back({{"context", handbook_part(i % 2 * 100, 400)},
                    {"question", " Who? " + handbook_part(0, i * i * 5)},
                    {"answer", "x"},
                    {"max_new_tokens", 1 + (i * 5 % 8) * 12}});
  }
  return rows;
}

struct Predictions {
  std::vector<TokenId> tokens;
  at::Tensor logprobs;  ///< [tokens, vocab]
};

/// Token by token, on a cache that serves this question alone.
Predictions predictions(const json& row, const AnyPress& press = {}, const CompressOptions& cache = {},
                        const std::vector<TokenId>& forced = {}) {
  GenerationRequest request =
      tiny().request(tiny().compress(row["context"].get<std::string>(), press, cache),
                     row["question"].get<std::string>(), {{row["max_new_tokens"].get<int64_t>()}});
  std::vector<at::Tensor> all;
  request.forced = forced;
  request.on_token = [&](TokenId, const at::Tensor& logprobs) { all.push_back(logprobs); };
  const Generation generation = generate(tiny().model(), std::move(request));
  return {generation.tokens, at::stack(all)};
}

double stepwise_kl(const json& row, const AnyPress& press, const CompressOptions& cache) {
  static std::map<json, Predictions> uncompressed;
  if (!uncompressed.contains(row)) uncompressed[row] = predictions(row);
  const auto& [tokens, full] = uncompressed[row];
  return (full.exp() * (full - predictions(row, press, cache, tokens).logprobs)).sum(1).mean().item<double>();
}

}  // namespace

TEST_CASE("questions that share a compression get the answers and the KL that each would get alone") {
  const std::string spec = GENERATE("kvzip(compression_ratio=0.5)", "finch(compression_ratio=0.5)", "auto(shrink=20)",
                                    "attention_matching(snapkv, compression_ratio=0.5)",
                                    "decoding(knorm, target_size=40, compression_interval=4)");
  const std::string type = GENERATE("auto", "k4v2");
  CompressOptions cache;
  if (type != "auto") cache.session = {.cache_type = RowType::int4, .value_type = RowType::int2};
  const Sweep sweep;
  const std::vector<json> rows = interleaved_questions();
  sweep.run({"--data", sweep.file("rows.jsonl", as_lines(rows)), "--press", spec, "--cache-dtype", type});
  std::set<double> compress_times;
  REQUIRE(sweep.lines().size() == 2 * rows.size());
  for (const json& line : sweep.lines()) {
    if (line["spec"] == "uncompressed") continue;
    const json& row = rows.at(line["sample"]);
    CAPTURE(spec, line);
    const Context context = tiny().compress(row["context"].get<std::string>(), make_press(spec), cache);
    const AnswerOptions options{{row["max_new_tokens"].get<int64_t>()}};
    CHECK(line["text"] == tiny().answer(context, row["question"].get<std::string>(), options).text);
    CHECK_THAT(line["kl"].get<double>(), WithinAbs(stepwise_kl(row, make_press(spec), cache), 1e-4));
    CHECK(line["decode_s"] > 0);
    compress_times.insert(line["compress_s"].get<double>());
  }
  if (spec.starts_with("kvzip")) CHECK(compress_times.size() == 2);  // One run for each context
}

TEST_CASE("outcomes depend on neither the batch, the sweep nor where a run stopped") {
  const Sweep whole;
  const Words data{"--data", whole.file("rows.jsonl", as_lines(interleaved_questions())), "--compression-ratio", "0.5"};
  const Words all = data + Words{"--press", "snapkv", "none", "--cache-dtype", "auto,int8", "bfloat16", "int8"};
  // How a GPU's matrix products round depends on their number of rows, so there only the rest may vary.
  const auto batch = [](const char* size) { return Words{"--batch-size", device().is_cpu() ? size : "1"}; };
  whole.run(all + batch("8"));
  REQUIRE(whole.results().size() == 6);

  const Sweep grown;
  for (const char* const type : {"int8", "bfloat16", "auto"})
    grown.run(data + Words{"--press", "none", "snapkv", "--cache-dtype", type, "--batch-size", "1"});
  CHECK(grown.outcomes() == whole.outcomes());
  CHECK(grown.results().size() == 6);

  const std::vector<json> lines = whole.lines();
  for (const int kept : {2, 6, 39}) {
    grown.file("out/samples.jsonl", as_lines({lines.begin(), lines.begin() + kept}));
    grown.run(all + batch("2"));
    CHECK(grown.outcomes() == whole.outcomes());
  }
}

TEST_CASE("predictions that were too many to keep give the same KL") {
  // With this vocabulary, each of 128 questions may keep those of 16 tokens.
  constexpr int64_t vocab = 1 << 17;
  const TemporaryFolder wide;
  copy_model("qwen3", wide.path(), {{"vocab_size", vocab}});
  Safetensors weights = read_safetensors(wide / "model.safetensors");
  at::Tensor& embedding = weights.tensors.at("model.embed_tokens.weight");
  embedding = at::constant_pad_nd(embedding, {0, 0, 0, vocab - embedding.size(0)});
  write_safetensors(wide / "model.safetensors", weights);

  std::vector<json> rows(128, {{"context", handbook_part(0, 400)}, {"answer", "x"}, {"max_new_tokens", 1}});
  rows[0]["max_new_tokens"] = 90;
  const auto first_line = [&](const char* samples) {
    const Sweep sweep{.model = wide.path()};
    sweep.run({"--data", sweep.file("rows.jsonl", as_lines(rows)), "--samples", samples, "--press", "knorm", "--budget",
               "9"});
    return sweep.lines().at(std::stoi(samples));
  };
  const json alone = first_line("1");
  const json among_many = first_line("128");
  CHECK((alone["decode_steps"] > 16 && alone["kl"] > 0.01 && among_many["sample"] == 0));
  CHECK_THAT(among_many["kl"].get<double>(), WithinAbs(alone["kl"].get<double>(), 1e-4));
}

TEST_CASE("each result names its cache type, and says how many times smaller it is") {
  const Sweep sweep;
  const json row = interleaved_questions().at(1);
  const Words data{"--data", sweep.file("rows.jsonl", row.dump())};
  const std::string table = sweep.run(data + Words{"--cache-dtype", "float16", "int8", "k4v4"}).out;
  const std::vector<std::pair<std::string, RowType>> types{
      {"float16", RowType::float16}, {"int8", RowType::int8}, {"int4", RowType::int4}};
  for (size_t i = 0; i < types.size(); ++i) {
    const auto& [name, type] = types[i];
    const json result = sweep.results().at(i);
    const CacheStats stats =
        tiny().compress(row["context"].get<std::string>(), {}, {.session = {.cache_type = type}}).session.stats();
    CHECK((result["cache_dtype"] == name && result["settings"]["cache_dtype"] == name));
    CHECK((result["cache_bytes"] == stats.bytes && result["uncompressed_bytes"] == stats.uncompressed_bytes));
    CHECK(result["shrink"] == static_cast<double>(stats.uncompressed_bytes) / static_cast<double>(stats.bytes));
    CHECK_THAT(table, ContainsSubstring(name));
    CHECK_THAT(read_bytes(sweep.folder / "out/divergence.svg"), ContainsSubstring("none, " + name));
  }
  CHECK(table.find('\n') <= 100);
  for (const char* const name : {"int5", "k4v1", "k4"})
    sweep.refuses(data + Words{"--cache-dtype", name}, "as in k4v2");
}

TEST_CASE("other commands take the dense cache types too, and store their names") {
  const auto bytes = [](const char* type) {
    return json::parse(output_of({"bench", "--model", tiny_model("qwen3"), "--context-tokens", "300", "--new-tokens",
                                  "1", "--repeats", "1", "--cache-dtype", type, "--json"}))["cache_bytes"];
  };
  std::vector<json> sizes;
  for (const char* const type : {"int2", "k4v2", "int4", "k8v4"}) sizes.push_back(bytes(type));
  CHECK(std::ranges::adjacent_find(sizes, std::greater_equal()) == sizes.end());

  const Sweep sweep;
  const auto teacher = [&](const char* type) {
    return Words{"teacher",
                 "--model",
                 sweep.model,
                 "--data",
                 source_dir() / "examples/data/problems.jsonl",
                 "--out-jsonl",
                 sweep.folder / "teacher",
                 "--decode-tokens",
                 "2",
                 "--cache-dtype",
                 type};
  };
  output_of(teacher("k4v2"));
  CHECK(read_json_lines(sweep.folder / "teacher.rank0.jsonl").at(0)["meta"]["settings"]["cache_dtype"] == "k4v2");
  check_refused(teacher("int4"), "k4v2");
}

TEST_CASE("each spec of auto comes once in a sweep, with the loss that it expected") {
  const Sweep sweep;
  const json row = interleaved_questions().at(0);
  sweep.run({"--data", sweep.file("rows.jsonl", row.dump()), "--press", "auto(shrink=8)", "auto(shrink=12)",
             "decoding(knorm)", "--compression-ratio", "0.25", "0.5"});
  std::vector<json> ratios;
  for (const json& result : sweep.results()) ratios.push_back(result["compression_ratio"]);
  CHECK(ratios == std::vector<json>{nullptr, nullptr, 0.25, 0.5});
  const Context context = tiny().compress(row["context"].get<std::string>(), make_press("auto(shrink=12)"));
  CHECK_THAT(sweep.results().at(1)["expected_kl"].get<double>(),
             WithinAbs(context.session.choices().at(0).expected_kl.value_or(-1), 1e-5));
  CHECK(!sweep.results().at(2).contains("expected_kl"));
  CHECK_THAT(read_bytes(sweep.folder / "out/divergence.svg"), ContainsSubstring(">auto(shrink)<"));
}

TEST_CASE("a press is compared with the uncompressed answer of its own run") {
  const Sweep sweep;
  const Words data{"--data", sweep.file("rows.jsonl", interleaved_questions().at(0).dump()), "--budget", "9000"};
  sweep.run(data + Words{"--press", "knorm"});
  std::vector<json> lines = sweep.lines();
  for (json& line : lines) line["text"] = "as another device words it";
  sweep.file("out/samples.jsonl", as_lines(lines));
  for (int run = 0; run < 2; ++run) {
    sweep.run(data + Words{"--press", "keydiff"});
    CHECK((sweep.results().at(0)["same_answer"] == 1 && sweep.results().at(1)["same_answer"] == 1));
  }
}

TEST_CASE("a released folder gains the new measures, and its quantized results stay apart") {
  const std::string type = GENERATE("int4", "float16");
  const Sweep sweep;
  copy(source_dir() / "tests/fixtures/formats/eval-v1", sweep.folder / "out");
  json settings = read_json(sweep.folder / "out/settings.json");
  settings.update({{"model", tiny_model("qwen3")}, {"cache_dtype", type}});
  sweep.file("out/settings.json", settings.dump());
  if (GENERATE(false, true)) {  // A grade that changes has all lines written anew.
    std::vector<json> lines = sweep.lines();
    lines.at(0)["score"] = 1;
    sweep.file("out/samples.jsonl", as_lines(lines));
  }
  const json stored = sweep.results().at(0);
  const Words again{
      "--task",  "needle,multi_key", "--context-tokens",    "300", "--samples",     "2", "--max-new-tokens", "3",
      "--press", stored["press"],    "--compression-ratio", "0.5", "--cache-dtype", type};
  sweep.refuses(again + Words{"--distractors", "2"}, "distractors was 0, and is now 2");

  for (int run = 0; run < 2; ++run) {
    const Outcome outcome = sweep.run(again);
    std::vector<json> results = sweep.results();
    std::erase_if(results, [&](const json& result) { return result["press"] != stored["press"]; });
    const bool is_apart = type == "int4";
    REQUIRE(results.size() == (is_apart ? 2 : 1));
    CHECK((results[0]["kl"] == stored["kl"] && results[0]["cache_dtype"] == type && results[0]["f1"] == 0));
    CHECK((results[0].contains("earlier_quantizer") == is_apart && !results.back().contains("earlier_quantizer")));
    CHECK((outcome.err.find("has results of an earlier quantizer") != std::string::npos) == is_apart);
    CHECK((outcome.out.find("int4 (old)") != std::string::npos) == is_apart);
  }
}

TEST_CASE("results of a press that has changed since stay apart, and right answers that turn wrong are counted") {
  const Sweep sweep;
  const std::vector<json> rows(
      3, {{"context", handbook_part(0, 300)}, {"question", "q"}, {"answer", "Rome"}, {"max_new_tokens", 1}});
  const Words flags{"--data", sweep.file("rows.jsonl", as_lines(rows)), "--press", "auto(shrink=8)"};
  sweep.run(flags);
  // As 0.10 stored them.
  std::vector<json> lines = sweep.lines();
  for (json& line : lines) {
    line.erase("revision");
    line["text"] = line["sample"] == (line["spec"] == "uncompressed" ? 2 : 0) ? "Oslo" : "Rome";
  }
  sweep.file("out/samples.jsonl", as_lines(lines));
  json settings = read_json(sweep.folder / "out/settings.json");
  settings["presses"].at(0).erase("revision");
  sweep.file("out/settings.json", settings.dump());

  const Outcome outcome = sweep.run(flags);
  const std::vector<json> results = sweep.results();
  REQUIRE(results.size() == 2);
  CHECK((!results[0].contains("revision") && results[1]["revision"] == 1));
  CHECK((results[0]["turned_wrong"] == 1 && results[0]["right_uncompressed"] == 2 && results[1]["turned_wrong"] == 2));
  CHECK_THAT(outcome.out, ContainsSubstring("auto(shrink=8) (old)") && ContainsSubstring("1 of 2"));
  CHECK_THAT(outcome.err, ContainsSubstring("an earlier version of a press"));
}

TEST_CASE("exact match, F1 and the share of same answers follow the stored replies") {
  struct Case {
    json fields;
    std::string reply;
    double exact_match;
    double f1;
  };
  const std::vector<Case> cases{{{{"answer", "the Denver Broncos"}}, " DENVER  broncos.", 1, 1},
                                {{{"answer", "Broncos"}}, "The Denver Broncos won", 0, 0.5},
                                {{{"answer", "to be or not to be"}}, "to to to", 0, 4.0 / 9},
                                {{{"answer", "Broncos Denver"}}, "Denver Broncos", 0, 1},
                                {{{"answer", "theatre"}}, "atre", 0, 0},
                                {{{"answer", "$1,500"}}, "“1500”", 1, 1},
                                {{{"answer", "Caf\u00e9"}}, "cafe\u0301", 1, 1},
                                {{{"answer", "北京市"}}, "在北京。", 0, 2.0 / 3},
                                {{{"answer", "Rome"}}, "", 0, 0},
                                {{{"answer", "A"}}, "", 0, 0},
                                {{{"answer", "A"}}, "The", 0, 0},
                                {{{"answer", "A"}}, " a.", 1, 1},
                                {{{"answer", "%"}}, "...", 0, 0},
                                {{{"answer", "%"}}, " %", 1, 1},
                                {{{"answer", "Rome"}}, "<think>Oslo</think>Rome", 1, 1},
                                {{{"answer", "Rome"}}, "<think>Rome", 0, 0},
                                {{{"answers", {"two cats", "2"}}}, "cats", 0, 2.0 / 3},
                                {{{"answer", {"11", "22"}}}, "11, 22", 1, 1},
                                {{{"options", {"Rome", "Paris"}}, {"answer", "Paris"}}, "B", 1, 1}};
  std::vector<json> rows;
  for (const Case& each : cases) {
    rows.push_back({{"context", "c"}, {"question", "q"}, {"max_new_tokens", 1}});
    rows.back().update(each.fields);
  }
  const Sweep sweep;
  const Words flags{"--data", sweep.file("rows.jsonl", as_lines(rows))};
  sweep.run(flags);
  std::vector<json> lines = sweep.lines();
  for (json& line : lines) line["text"] = line["spec"] == "uncompressed" ? " Rome\n" : cases.at(line["sample"]).reply;
  sweep.file("out/samples.jsonl", as_lines(lines));
  sweep.run(flags);
  for (const json& line : sweep.lines()) {
    if (line["spec"] == "uncompressed") continue;
    const Case& expected = cases.at(line["sample"]);
    CAPTURE(line);
    CHECK(line["exact_match"] == expected.exact_match);
    CHECK_THAT(line["f1"].get<double>(), WithinAbs(expected.f1, 1e-12));
    CHECK(line["same_answer"] == (expected.reply.ends_with("</think>Rome") ? 1 : 0));
  }
  CHECK_THAT(sweep.results().at(0)["exact_match"].get<double>(), WithinAbs(8.0 / 19, 1e-12));
  CHECK_THAT(sweep.results().at(0)["same_answer"].get<double>(), WithinAbs(1.0 / 19, 1e-12));
}
