#include <kvpress/core/safetensors.hpp>
#include <regex>

#include "support/problems.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

namespace {

/// A folder for an evaluation's inputs, with its output in `out`.
struct Sweep {
  TemporaryFolder folder;
  std::string model = tiny_model("qwen3");

  Words command(const Words& flags) const {
    return Words{"eval", "--model", model, "--dtype", "float32", "--out", folder / "out"} + flags;
  }

  /// On the tests' own device, since rounding magnifies the least difference between two.
  Outcome run(const Words& flags) const {
    const bool pretends = !device().is_cpu() && exists(binary_dir() / "lib/libpretend_gpu.so");
    Outcome outcome = run_program(command(flags + Words{"--device", device().str()}), "",
                                  pretends ? "export LD_PRELOAD=libpretend_gpu.so" : "");
    CAPTURE(flags, outcome.err);
    REQUIRE(outcome.status == 0);
    return outcome;
  }

  std::string file(const std::string& name, const std::string& bytes) const {
    write_bytes(folder / name, bytes);
    return folder / name;
  }

  std::vector<json> results() const { return read_json_lines(folder / "out/results.jsonl"); }
  std::vector<json> lines() const { return read_json_lines(folder / "out/samples.jsonl"); }

  /// All of each line but its times, by what it measures.
  std::map<json, json> outcomes() const {
    std::map<json, json> all;
    for (json line : lines()) {
      for (const char* const time : {"compress_s", "decode_s", "decode_steps"}) line.erase(time);
      all[{line["spec"], line["cache_dtype"], line["sample"]}] = line;
    }
    return all;
  }
};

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

/// Token by token, on caches that serve this question alone.
double stepwise_kl(const json& row, const AnyPress& press, const CompressOptions& cache) {
  const AnswerOptions options{{row["max_new_tokens"].get<int64_t>()}};
  std::vector<TokenId> reference;
  const auto predictions = [&](const AnyPress& applied, const CompressOptions& stored) {
    GenerationRequest request = tiny().request(tiny().compress(row["context"].get<std::string>(), applied, stored),
                                               row["question"].get<std::string>(), options);
    std::vector<at::Tensor> all;
    request.forced = reference;
    request.on_token = [&](TokenId, const at::Tensor& logprobs) { all.push_back(logprobs); };
    reference = generate(tiny().model(), std::move(request)).tokens;
    return at::stack(all);
  };
  const at::Tensor full = predictions({}, {});
  return (full.exp() * (full - predictions(press, cache))).sum(1).mean().item<double>();
}

json squad_question(const std::string& question, const Words& answers) {
  json listed = json::array();
  for (const std::string& answer : answers) listed.push_back({{"text", answer}, {"answer_start", 0}});
  return {{"id", question}, {"question", question}, {"answers", listed}, {"is_impossible", answers.empty()}};
}

/// Each has two paragraphs, each of those five questions and one that cannot be answered.
json squad_data(int articles) {
  json data = json::array();
  for (int a = 0; a < articles; ++a) {
    json paragraphs = json::array();
    for (int p = 0; p < 2; ++p) {
      json questions = json::array({squad_question("What is not there?", {})});
      for (int q = 0; q < 5; ++q)
        questions.push_back(squad_question(fmt::format(" Who is {}{}{}?", a, p, q), {"x", "y"}));
      paragraphs.push_back({{"context", fmt::format("Article {} has a paragraph {}.", a, p)}, {"qas", questions}});
    }
    data.push_back({{"title", fmt::format("T{}", a)}, {"paragraphs", paragraphs}});
  }
  return data;
}

/// The first generated context, which a chat template gives away in its error.
std::string generated_context(const Words& flags) {
  const Sweep sweep;
  const std::string chat = sweep.file(
      "chat.jinja",
      "{% set text = messages[0].content %}{% if text | length > 900 %}{{ raise_exception(text | replace('\\n', '|')) "
      "}}{% endif %}{{ text }}");
  return run_program(sweep.command(flags + Words{"--chat-template", chat, "--samples", "1"})).err;
}

std::set<std::string> distinct_matches(const std::string& text, const std::string& pattern) {
  const std::regex regex(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), regex, 1), std::sregex_token_iterator()};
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
  whole.run(all);
  REQUIRE(whole.results().size() == 6);

  const Sweep grown;
  for (const char* const type : {"int8", "bfloat16", "auto"})
    grown.run(data + Words{"--press", "none", "snapkv", "--cache-dtype", type, "--batch-size", "1"});
  CHECK(grown.outcomes() == whole.outcomes());
  CHECK(grown.results().size() == 6);

  const std::vector<json> lines = whole.lines();
  for (const int kept : {2, 6, 39}) {
    grown.file("out/samples.jsonl", as_lines({lines.begin(), lines.begin() + kept}));
    grown.run(all + Words{"--batch-size", "2"});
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
    check_refused(sweep.command(data + Words{"--cache-dtype", name}), "as in k4v2");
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

TEST_CASE("a sweep warns if the uncompressed model no longer gives its stored answers") {
  const Sweep sweep;
  const Words data{"--data", sweep.file("rows.jsonl", interleaved_questions().at(0).dump()), "--budget", "9"};
  const auto warns = [&](const char* press) {
    return sweep.run(data + Words{"--press", press}).err.find("words differently") != std::string::npos;
  };
  CHECK((!warns("knorm") && !warns("keydiff")));
  std::vector<json> lines = sweep.lines();
  lines.at(0)["text"] = "something else";
  sweep.file("out/samples.jsonl", as_lines(lines));
  CHECK(warns("tova"));
}

TEST_CASE("a released folder gains the new measures, and its quantized results stay apart") {
  const std::string type = GENERATE("int4", "float16");
  const Sweep sweep;
  copy(source_dir() / "tests/formats/eval-v1", sweep.folder / "out");
  json settings = read_json(sweep.folder / "out/settings.json");
  settings.update({{"model", tiny_model("qwen3")}, {"cache_dtype", type}});
  sweep.file("out/settings.json", settings.dump());
  const json stored = sweep.results().at(0);
  const Words again{
      "--task",  "needle,multi_key", "--context-tokens",    "300", "--samples",     "2", "--max-new-tokens", "3",
      "--press", stored["press"],    "--compression-ratio", "0.5", "--cache-dtype", type};
  check_refused(sweep.command(again + Words{"--distractors", "2"}), "distractors was 0, and is now 2");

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

TEST_CASE("every form of SQuAD gives the samples of the same rows written out") {
  const json data = squad_data(3);
  std::vector<json> flat;
  std::vector<json> plain;
  std::string table = "title,context,question,answers\n";
  for (const json& article : data) {
    const json& paragraphs = article["paragraphs"];
    for (const json& paragraph : paragraphs) {
      for (const json& asked : paragraph["qas"]) {
        const bool has_answer = !asked["answers"].empty();
        const Words texts = has_answer ? Words{"x", "y"} : Words{};
        const auto question = asked["question"].get<std::string>();
        flat.push_back({{"title", article["title"]},
                        {"context", paragraph["context"]},
                        {"question", question},
                        {"answers", {{"text", texts}}}});
        table += fmt::format("{},{},{},\"{{'text': array([{}], dtype=object)}}\"\n", article["title"].dump(),
                             paragraph["context"].dump(), question, has_answer ? "'x', 'y'" : "");
        if (!has_answer) continue;
        plain.push_back({{"context", paragraphs[0]["context"].get<std::string>() + "\n\n" +
                                         paragraphs[1]["context"].get<std::string>()},
                         {"question", "\n\nAnswer from the text above in a few words." + question},
                         {"answer_prefix", "Answer:"},
                         {"answers", texts},
                         {"task", "squad"},
                         {"max_new_tokens", 32}});
      }
    }
  }
  const auto digest = [](const std::string& name, const std::string& bytes, const Words& flags = {}) {
    const Sweep sweep;
    const std::string notes = sweep.run(Words{"--data", sweep.file(name, bytes)} + flags).err;
    CHECK((notes.find("left out: 6") != std::string::npos) == (name != "plain.jsonl"));
    return sweep.results().at(0)["settings"]["samples_digest"];
  };
  const json expected = digest("plain.jsonl", as_lines(plain));
  const std::string nested = json{{"version", "v2.0"}, {"data", data}}.dump(2);
  CHECK(digest("nested.json", nested) == expected);
  CHECK(digest("articles.json", data.dump()) == expected);
  CHECK(digest("flat.jsonl", as_lines(flat)) == expected);
  CHECK(digest("wrapped.json", json{{"data", flat}}.dump()) == expected);
  CHECK(digest("flat.csv", table) == expected);
  for (const json& none : {json{{"answers", nullptr}, {"is_impossible", true}}, json{{"answers", {{"text", {""}}}}}}) {
    flat.front().erase("is_impossible");
    flat.front().update(none);
    CHECK(digest("flat.jsonl", as_lines(flat)) == expected);
  }

  std::vector<json> spread;
  for (const size_t row : {0, 1, 2, 3, 5, 6, 7, 8, 10, 15}) spread.push_back(plain[row]);
  CHECK(digest("nested.json", nested, {"--samples", "10"}) == digest("plain.jsonl", as_lines(spread)));

  for (size_t i = 0; i < plain.size(); ++i) plain[i]["context"] = data[i / 10]["paragraphs"][i / 5 % 2]["context"];
  CHECK(digest("nested.json", nested, {"--context-tokens", "5"}) == digest("plain.jsonl", as_lines(plain)));
}

TEST_CASE("SQuAD's flat rows can be asked as they stand, and a folder that did so resumes") {
  const Sweep sweep;
  const json row{{"context", "The cat is Rex."},
                 {"question", " Its name?"},
                 {"answers", {{"text", {"Rex"}}}},
                 {"max_new_tokens", 6}};
  const Words data{"--data", sweep.file("rows.jsonl", row.dump())};
  sweep.run(data + Words{"--plain-rows"});
  CHECK(sweep.lines().at(0)["text"] == tiny().answer(tiny().compress("The cat is Rex."), " Its name?", {{6}}).text);

  json settings = read_json(sweep.folder / "out/settings.json");
  for (const char* const key : {"plain_rows", "distractors", "haystack"}) settings.erase(key);
  // The first release took the whole object for the reference, as it would a row that has it as text.
  const Sweep as_text;
  json written = row;
  written.erase("answers");
  written["answer"] = row["answers"].dump();
  as_text.run({"--data", as_text.file("rows.jsonl", written.dump())});
  const json released_digest = as_text.results().at(0)["settings"]["samples_digest"];
  REQUIRE(released_digest != settings["samples_digest"]);
  settings["samples_digest"] = released_digest;
  sweep.file("out/settings.json", settings.dump());
  for (int run = 0; run < 2; ++run) sweep.run(data);
  CHECK((sweep.lines().size() == 2 && sweep.results().at(0)["settings"]["plain_rows"] == true));
}

TEST_CASE("a fault in a SQuAD file is named with its place") {
  const Sweep sweep;
  const auto refuses = [&](const std::string& place, const json& value, const std::string& cause) {
    json data = squad_data(2);
    data[json::json_pointer(place)] = value;
    check_refused(sweep.command({"--data", sweep.file("a.json", json{{"data", data}}.dump())}), cause);
  };
  refuses("/1/paragraphs/0/qas/2/question", " ", "entry 2, paragraph 1, question 3: the field question");
  refuses("/1/paragraphs/0/qas/2/answers", nullptr, "entry 2, paragraph 1, question 3");
  refuses("/0/paragraphs/1/context", nullptr, "entry 1, paragraph 2: the field context");
  refuses("/0/paragraphs/1/qas", "none", "qas must be a list");
  refuses("/1/paragraphs", nullptr, "entry 2: paragraphs is missing");
  refuses("/1", 7, "entry 2: expected an object");
  refuses("", json::array(), "data is an empty list");
  refuses("", json::parse(R"([{"paragraphs": [{"context": "c", "qas": []}]}])"), "no question with an answer");
}

TEST_CASE("generated tasks hide their facts among others of the same kind") {
  const Words length{"--context-tokens", "4000"};
  const std::string needle = generated_context(length + Words{"--task", "needle", "--distractors", "40"});
  CHECK(distinct_matches(needle, R"(secret number for ([a-z-]+) is \d{6}\.)").size() == 41);
  CHECK(distinct_matches(needle, R"( is (\d{6})\.)").size() == 41);
  const std::string values = generated_context(length + Words{"--task", "multi_value"});
  CHECK(distinct_matches(values, R"(One secret number for ([a-z]+))").size() == 3);
  const std::string chains = generated_context(length + Words{"--task", "variable_tracking"});
  CHECK(distinct_matches(chains, R"(VAR ([a-z]+) =)").size() == 12);
  CHECK(distinct_matches(chains, R"(= (\d{6}))").size() == 3);
}

TEST_CASE("a haystack takes the place of the filler, whatever its line ends") {
  std::string text;
  for (int i = 0; i < 150; ++i) text += fmt::format("Note {} is short.{}", i, i % 5 == 4 ? "\n\n" : " ");
  const Sweep sweep;
  const auto flags = [&](const std::string& bytes, const char* tokens = "1200") {
    return Words{"--task", "needle", "--context-tokens", tokens, "--haystack", sweep.file("hay.txt", bytes)};
  };
  const std::string context = generated_context(flags(text));
  CHECK(std::regex_search(context, std::regex(R"(Note \d+ is short\.\|\|Note)")));
  const std::regex known(
      R"(^.*Remember them\.|Note \d+ is short\.|The secret number for \w+ is \d+\.|\[\[kvpress:question.*|[ |\n])");
  CHECK(std::regex_replace(context, known, "").empty());
  CHECK(distinct_matches(context, R"( is (\d{6})\.)").size() == 9);

  const Words one{"--samples", "1"};
  sweep.run(flags(text) + one);
  const json tokens = sweep.results().at(0)["context_tokens"];
  CHECK((tokens > 1100 && tokens <= 1210));
  sweep.run(flags(std::regex_replace(text, std::regex("\n"), "\r\n")) + one);
  check_refused(sweep.command(flags("So. " + text) + one), "the samples are not the same");
  check_refused(sweep.command(flags(text, "4000")), "the haystack is too short");
  check_refused(sweep.command(flags(" \n")), "has no text");
  check_refused(sweep.command({"--data", "rows.jsonl", "--haystack", "hay.txt"}), "do not go with --data");
}
