#include "support/problems.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Of the last row, the letters that count as right. With a context, they must be the same.
std::string right_letters(const std::vector<std::pair<Words, json>>& choices_and_answers) {
  std::vector<json> rows;
  for (const auto& [choices, answer] : choices_and_answers)
    rows.push_back({{"question", "Which?"}, {"choices", choices}, {"answer", answer}});
  const Row question = problems_in("a.jsonl", as_lines(rows)).back();
  CHECK(question.mode == "medxpertqa");
  for (json& row : rows) row["context"] = "c";
  const Row passage = problems_in("a.jsonl", as_lines(rows)).back();
  std::string right;
  char letter = 'A';
  for (const std::string& text : choices_and_answers.back().first) {
    const double expected = score(question, {letter});
    if (expected == 1) right += letter;
    for (const std::string& reply : {std::string{letter}, fmt::format("({}) {}", letter, text)}) {
      CAPTURE(reply);
      CHECK_THAT(question.prompt, ContainsSubstring(fmt::format("({}) {}", letter, text)));
      CHECK((score(question, reply) == expected && score(passage, reply) == expected));
    }
    ++letter;
  }
  return right;
}

}  // namespace

TEST_CASE("a reference names its choice by letter, text or index") {
  const Words cities{"Rome", "Paris", "Oslo"};
  const Words numbers{"1", "2", "3"};
  for (const char* const answer : {"B", "(b)", "Paris", "paris.", "B. Paris"})
    CHECK(right_letters({{cities, answer}}) == "B");
  CHECK(right_letters({{{"3", "18"}, "18"}}) == "B");
  CHECK(right_letters({{{"aa", "Aa"}, "Aa"}}) == "B");
  CHECK(right_letters({{cities, 0}, {cities, 1}}) == "B");
  CHECK(right_letters({{cities, 3}, {cities, "1.0"}}) == "A");
  CHECK(right_letters({{cities, "C"}, {cities, 0}, {cities, 1}}) == "B");
  CHECK(right_letters({{cities, 0}, {numbers, 1}}) == "B");
  CHECK(right_letters({{cities, "Oslo"}, {numbers, 1}}) == "A");
  CHECK(right_letters({{cities, "Oslo"}, {{"O", "A"}, "A"}}) == "B");

  CHECK_REFUSED(right_letters({{cities, 1}, {cities, 2}}), "line 1: the answer may mean choice B (as index0) or A");
  CHECK_REFUSED(right_letters({{numbers, 1}}), "choice A (as text) or B (as index0)");
  CHECK_REFUSED(right_letters({{cities, 0}, {cities, 3}}), "line 2: the answer 3 names a choice as index1");
  CHECK_REFUSED(right_letters({{cities, "Bern"}}), "neither the letter nor the text");
  CHECK(score(problem({{"question", "q"}, {"options", numbers}, {"answer", 1}, {"Answer Form", "index0"}}), "B") == 1);
}

TEST_CASE("a reply without a letter counts by its choice's text") {
  const json row{{"context", "c"}, {"question", "q"}, {"choices", {"York", "New York", "Rome"}}, {"answer", "B"}};
  const Row passage = problem(row);
  for (const char* const reply : {"New York", "He lives in New York now.", "It is not Rome, but New York."})
    CHECK(score(passage, reply) == 1);
  for (const char* const reply : {"York", "(C) New York", "Rome, not New York", ""}) CHECK(score(passage, reply) == 0);
  for (const char* const reply : {"Rome or New York", "York or Rome"}) CHECK(score(passage, reply) == -1);
  const Row sum = problem({{"question", "q"}, {"options", {"3", "18"}}, {"answer", "18"}});
  CHECK((score(sum, "\\boxed{18}") == 1 && score(sum, "\\boxed{3}") == 0));
}

TEST_CASE("choices may stand in columns") {
  const std::string clean = problem({{"question", "q"}, {"options", {"w", "x", "y", "z"}}}).prompt;
  for (const std::string header : {"A,B,C,D", "a,b,c,d", "Option A,Option B,Option C,Option D"}) {
    const Row row = problems_in("a.csv", "question," + header + ",answer\nq,w,x,y,z,C\n").at(0);
    CHECK((row.prompt == clean && score(row, "C") == 1 && score(row, "D") == 0));
  }
  const json columnar{{"text", {"w", "x", "y", "z"}}, {"label", {"A", "B", "C", "D"}}};
  CHECK(problem({{"question", "q"}, {"choices", columnar}}).prompt == clean);
  CHECK(problems_in("a.csv", "question,a,b,answer\nq,3,4,7\n").at(0).mode == "math");
  CHECK(problem({{"question", "q"}, {"choices", json::array()}, {"answer", 7}}).mode == "math");
}
