#include "support/problems.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

namespace {

const json longbench_v2{{"context", "The cat is Rex."},
                        {"question", "Its name?"},
                        {"choice_A", "Rex"},
                        {"choice_B", "Tom"},
                        {"choice_C", "Sam"},
                        {"choice_D", "Max"},
                        {"answer", "A"}};

}  // namespace

TEST_CASE("LongBench's questions and choices reach the model, and its answers are alternatives") {
  for (const char* const task : {"hotpotqa", "triviaqa_e", "unheard_of"}) {
    const Row row = problem(longbench(task, "Its name?", {"King", "Rex"}));
    CHECK((row.prompt.starts_with("The cat is Rex.") && row.prompt.ends_with("Its name?")));
    CHECK((score(row, "Rex") == 1 && score(row, "Rexford") == 0));
  }
  CHECK(score(problem(longbench("trec", "Who?", {"Food"})), "\nAnimal\nQuestion: What?\nType: Food") == 0);
  CHECK_THAT(problem(longbench("passage_count", "", {"3"})).prompt, ContainsSubstring("How many"));
  CHECK(score(problem(longbench("gov_report", "", {"A summary"})), "A summary") == -1);

  const Row choice = problem(longbench_v2);
  CHECK_THAT(choice.prompt,
             ContainsSubstring("The cat is Rex.") && ContainsSubstring("(A) Rex\n(B) Tom\n(C) Sam\n(D) Max"));
  CHECK((score(choice, "C.Sam") == 0 && score(choice, "The correct answer is (A)") == 1));
  json numbered = longbench_v2;
  numbered["answer"] = 7;
  CHECK_REFUSED(problem(numbered), "neither the letter nor the text of a choice");
}

TEST_CASE("rows that come with their instructions are left as they are") {
  json listed = longbench_v2;
  listed["question"] = "Name?\n(A) Rex\n(B) Tom\n(C) Sam\n(D) Max";
  CHECK(problem(listed).prompt == "The cat is Rex.\nName?\n(A) Rex\n(B) Tom\n(C) Sam\n(D) Max");
  const Row row = problem({{"context", "c"}, {"question", "q"}, {"answers", {"x", "y"}}, {"task", "musique"}});
  CHECK((row.prompt == "c\nq" && score(row, "y") == 1));
}
