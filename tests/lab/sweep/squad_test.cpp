#include "sweep/sweep_runs.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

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

}  // namespace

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
  const auto digest = [](const std::string& name, const std::string& bytes,
                         const Words& flags = {"--max-new-tokens", "1"}) {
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

  std::vector<json> spread;  // These keep their own limit on tokens.
  for (const size_t row : {0, 1, 2, 3, 5, 6, 7, 8, 10, 15}) spread.push_back(plain[row]);
  CHECK(digest("nested.json", nested, {"--samples", "10"}) == digest("plain.jsonl", as_lines(spread), {}));

  for (size_t i = 0; i < plain.size(); ++i) plain[i]["context"] = data[i / 10]["paragraphs"][i / 5 % 2]["context"];
  CHECK(digest("nested.json", nested, {"--context-tokens", "5", "--max-new-tokens", "1"}) ==
        digest("plain.jsonl", as_lines(plain)));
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
    sweep.refuses({"--data", sweep.file("a.json", json{{"data", data}}.dump())}, cause);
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
