#include <random>

#include "support/problems.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("references are found by word and number boundaries") {
  for (const auto& [reference, right, wrong] : std::vector<std::tuple<json, Words, Words>>{
           {18,
            {"18", "It is 18.", "(18)", "$18", "18kg", "18.00", "17, 18", "10-18", "**18**", "共18个", "１８",
             "100，18"},
            {"180", "118", "18.5", "0.18", ".18", "1,180", "18,000", "-18", "is −18", "A18", "18a7", "1.18.2", "18/5",
             "18:30", ""}},
           {"-18", {"It is -18", "−18"}, {"18", "10-18"}},
           {41.0, {"41", "41.0"}, {"410", "41.05"}},
           {"1,500", {"1500", "1,500.0"}, {"1", "500", "15"}},
           {"1.5E+03", {"1500"}, {"1.5"}},
           {"1\u00a0500", {"1500"}, {"500"}},
           {0.5, {".5", "0.5", "0.50"}, {"5", "0.55"}},
           {"3.10", {"Python 3.10."}, {"Python 3.1", "3.100"}},
           {"Python 3.10", {"python 3.10"}, {"Python 3.1"}},
           {"41.00", {"41", "41.0"}, {"4100"}},
           {"12345678901234567890", {"12345678901234567890"}, {"12345678901234567891"}},
           {" New  York ", {"NEW\nYORK!", "new\u00a0york's"}, {"New Yorker", "York New"}},
           {"cat", {"A cat.", "猫是cat吗"}, {"category", "bobcat"}},
           {"Paris.", {"in Paris, France"}, {"Parisian"}},
           {"O'Neil", {"O’Neil"}, {"Neil"}},
           {"Café", {"CAFE\u0301"}, {"cafés"}},
           {"Москва", {"это москва"}, {"москвах"}},
           {"C++", {"in C++20"}, {"in C"}},
           {"北京", {"他住在北京市"}, {"南京"}},
           {"カ", {"アカイ"}, {"アガイ"}},
           {"서울", {"서울입니다"}, {"서우"}}}) {
    CAPTURE(reference);
    for (const std::string& reply : right) {
      CAPTURE(reply);
      CHECK(score(reference, "mine", reply) == 1);
    }
    for (const std::string& reply : wrong) {
      CAPTURE(reply);
      CHECK(score(reference, "mine", reply) == 0);
    }
  }
}

TEST_CASE("a number is found among others exactly if it is one of them") {
  std::mt19937 random(1);
  const auto draw = [&] { return (static_cast<int>(random() % 61) - 30) / 2.0; };
  for (int round = 0; round < 300; ++round) {
    const double wanted = draw();
    std::vector<double> given(12);
    std::ranges::generate(given, draw);
    const std::string reply =
        fmt::format("So {}.", fmt::join(given, std::array{", ", " and ", "\n", "、"}.at(round % 4)));
    CAPTURE(wanted, reply);
    CHECK(grade({.mode = "ruler", .answer = json(wanted).dump()}, reply) ==
          (std::ranges::count(given, wanted) > 0 ? 1 : 0));
  }
}

TEST_CASE("substrings count only where the task or the folder is RULER's") {
  for (const char* const task : {"niah_single_1", "niah", "vt", "cwe", "fwe", "qa_2"})
    CHECK(score("18", task, "180") == 1);
  for (const char* const task : {"", "needle", "qa", "qasper", "vtol"}) CHECK(score("18", task, "180") == 0);
  const json row{{"input", "Seven owls. How many?"}, {"outputs", {"7", "seven"}}};
  CHECK(score(problem(row, "qa_1/validation.jsonl"), "77") == 1);
  CHECK(score(problem(row, "vt/validation.jsonl"), "77") == 0.5);
  CHECK(score(problem(row, "mine/qa_1.jsonl"), "77") == 1);
}

TEST_CASE("several outputs need a task to say whether all are required") {
  json row{{"input", "Seven owls. How many?"}, {"outputs", {"7", "seven"}}};
  CHECK_REFUSED(problem(row, "mine/validation.jsonl"), "line 1: the row has several outputs but no task");
  row["task"] = "all";
  CHECK((score(problem(row), "77") == 0 && score(problem(row), "7") == 0.5));
  row["task"] = "qa";
  CHECK(score(problem(row), "7") == 1);
}

TEST_CASE("a blank reference matches nothing") {
  for (const char* const task : {"qa_1", "niah", "mine"}) {
    CHECK(score({"", "zzz", " ", nullptr}, task, "null and any reply") == 0);
    CHECK(score({"", "zzz"}, task, "zzz") == 1);
    CHECK(score("\u200b", task, "any reply") == 0);
    CHECK(score("['']", task, "[''] or any reply") == -1);
  }
}

TEST_CASE("answers are alternatives, also as SQuAD stores them") {
  for (const char* const answers :
       {R"(["2", "two"])", R"({"text": ["2", "two"], "answer_start": [0, 5]})",
        R"([{"text": "2", "answer_start": 0}, {"text": "two", "answer_start": 5}])",
        R"x("{'text': array(['2', 'two'], dtype=object), 'answer_start': array([0, 5], dtype=int32)}")x"}) {
    CAPTURE(answers);
    json row{{"context", "c"}, {"question", "q"}, {"answers", json::parse(answers)}};
    CHECK((score(problem(row), "two") == 1 && score(problem(row), "5") == 0));
    row["task"] = "cwe";
    CHECK(score(problem(row), "two") == 0.5);
  }
}
