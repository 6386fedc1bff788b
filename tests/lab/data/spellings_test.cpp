#include "support/problems.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

namespace {

Words answers_in(const std::string& table) {
  Words answers;
  for (const Row& row : problems_in("a.csv", table)) answers.push_back(json::parse(row.answer));
  return answers;
}

}  // namespace

TEST_CASE("lists read alike as JSON, Python and numpy write them") {
  for (const char* const list :
       {R"(["Miso", "O'Neil"])", R"(['Miso', "O'Neil"])", "['Miso'\n \"O'Neil\"]", R"(('Miso', 'O\'Neil'))",
        R"( [ 'Mis\x6f', 'O\u2019Neil', nan, ] )", R"(array(['Miso', "O'Neil"], dtype=object))",
        R"([np.str_('Miso'), np.str_("O'Neil")])", "[41, 42]", "[41 42]", "[41. 42.]", "[41.0, 42.0]"}) {
    CAPTURE(list);
    CHECK(score(list, "mine", "O'Neil, 42, Miso and 41") == 1);
    CHECK(score(list, "mine", "Miso 41") == 0.5);
  }
  CHECK(score("(3, 4)", "mine", "(3, 5)") == 0);
  const Row interval = problem({{"problem", "p"}, {"answer", "[1, 2]"}});
  CHECK((score(interval, "\\boxed{[1,2]}") == 1 && score(interval, "\\boxed{1}") == 0));
  CHECK(score(problem({{"problem", "p"}, {"answer", "[5]"}}), "\\boxed{5}") == 1);

  CHECK_REFUSED(score("['a' 'b' ... 'z']", "vt", ""), "line 1: answer starts like a list");
  CHECK_REFUSED(score("['a', " + std::string(100'000, '['), "vt", ""), "starts like a list");
  CHECK_REFUSED(score("{'text': ['a']}", "vt", ""), "must be text, a number or a list");
  CHECK_REFUSED(score(json::parse("[[1], [2]]"), "vt", ""), "must be text, a number or a list");
}

TEST_CASE("options read alike as JSON, Python and numpy write them") {
  const std::string clean = problem({{"question", "Which?"}, {"options", {{"A", "x"}, {"B", "y"}}}}).prompt;
  CHECK_THAT(clean, ContainsSubstring("Which?\n\nAnswer choices:\n(A) x\n(B) y\n\nThink"));
  for (const char* const options : {R"({"A": "x", "B": "y"})", "{'A': 'x', 'B': 'y'}", "['x' 'y']",
                                    "[{'letter': 'A', 'content': 'x'}\n {'letter': 'B', 'content': 'y'}]"}) {
    CHECK(problem({{"question", "Which?"}, {"options", options}}).prompt == clean);
  }
  CHECK(problem({{"question", "Which?"}, {"Choice A", "x"}, {"Choice B", "y"}}).prompt == clean);
  CHECK_REFUSED(problem({{"question", "Which?"}, {"options", "x or y"}}), "options must be a list");
}

TEST_CASE("decimal commas are read, or refused where they are in doubt") {
  CHECK(answers_in("problem;answer\np;8,5\np;-1.234,5\np;1\u00a0234,5\np;0,125\np;NaN\n") ==
        Words{"8.5", "-1234.5", "1234.5", "0.125", ""});
  CHECK(answers_in("problem;answer\np;8.5\np;1,234\np;2.375\n") == Words{"8.5", "1,234", "2.375"});
  CHECK(answers_in("problem,answer\np,\"1,2\"\np,\\pi\np,\"1,234\"\n") == Words{"1,2", "\\pi", "1,234"});
  CHECK_REFUSED(answers_in("problem;answer\np;1,234\n"),
                R"(line 2: answer is "1,234", which may mean "1.234" or "1234")");
  CHECK_REFUSED(answers_in("problem;answer\np;8,5\np;1.500\n"), "line 3");
  CHECK_REFUSED(answers_in("problem;answer\np;8.5\np;1,2\n"), R"("1.2" or "1, 2")");
  for (const std::string other : {"\\pi", "4,-7", "yes"})
    CHECK_REFUSED(answers_in("problem;answer\np;1,2\np;" + other), R"(line 2: answer is "1,2", which may mean)");
  for (const char* const table :
       {"problem,answer\np,5\np,\"8,5\"\n", "context\tquestion\tanswer\nc\tq\t5\nc\tq\t8,5\n"})
    CHECK_REFUSED(answers_in(table), R"(line 3: the answer "8,5" may be one number or two; write "8.5" for one)");
  CHECK_REFUSED(problem({{"problem", "p"}, {"answer", "8,5"}}), "one number or two");
  CHECK(answers_in("problem,answer\np,\"8, 5\"\n") == Words{"8, 5"});
  CHECK(answers_in("context,question,answer\n\"Es sind 8,5 Meter.\",q,\"8,5\"\n") == Words{"8,5"});
  CHECK_REFUSED(answers_in("problem,answer\np,8,5\n"), "needs quotes");
  CHECK_REFUSED(answers_in("problem,answer\np,#DIV/0!\n"), "spreadsheet error");

  const std::string header = "Patient Note;Question;Output Type;Ground Truth Answer;Lower Limit;Upper Limit\n";
  const Row dose = problems_in("a.csv", header + "n;q;decimal;2,5;2,375;2,625").at(0);
  CHECK((score(dose, "\\boxed{2.6}") == 1 && score(dose, "\\boxed{2.7}") == 0));
  const Row large = problems_in("a.csv", header + "n;q;decimal;1,234.5;1,172.8;1,296.2").at(0);
  CHECK((score(large, "\\boxed{1200}") == 1 && score(large, "\\boxed{1300}") == 0));
}

TEST_CASE("a table may have a title, and any spelling of its columns") {
  const std::string row = "c,q,It is,7\n";
  const std::string header = "context,question,answer_prefix,answer\n";
  for (const std::string& table :
       {"My questions\n\n" + header + row, "Question,,,\n,,,\n" + header + row,
        "Made by; Ann\nDate; today\n" + header + row, "Input,,,Output\n" + header + row,
        "Context,QUESTION,Answer Prefix,Answer\n" + row, "context,question,answer-prefix,answer\n" + row,
        "context,question,answerPrefix,answer\n" + row + "context,question,answerPrefix,answer\n"}) {
    CAPTURE(table);
    const std::vector<Row> rows = problems_in("a.csv", table);
    REQUIRE(rows.size() == 1);
    CHECK((rows[0].prompt == "c\nq\nIt is" && rows[0].answer == R"("7")"));
  }
  CHECK(problems_in("a.csv", "problem,id\n\"Read this:\nquestion,answer\n1,2\",5\n")
            .at(0)
            .prompt.starts_with("Read this"));
  CHECK_REFUSED(problems_in("a.csv", "Title\n\nproblem,answer\n,4\n"), "line 4");
  CHECK_REFUSED(problems_in("a.csv", "problem,answer\np,4\nTotal,4\n"), "line 3: the last row holds totals");
  CHECK_REFUSED(problems_in("a.csv", "```csv\nproblem\np\n```\n"), "code fence");
  CHECK_REFUSED(trace_in("t.csv", "think,answer\n,(kg)\nt,4\n"), "line 2: the row has no problem");
  CHECK(answers_in("problem,answer\np,NaN\np,４１\n") == Words{"", "41"});

  const Row trace = trace_in("t.csv", "Think,Student Text,Meta\nt,4,\"{'method': 'knorm', 'mem_len': 8}\"\n");
  CHECK((trace.think == "t" && trace.student_text == "4" && trace.meta.mem_len == 8));
}

TEST_CASE("problems and traces open in a named encoding") {
  const TemporaryFolder folder;
  write_bytes(folder / "a.csv", "problem,think\ncaf\xE9,\x80\n");
  CHECK_REFUSED(read_problems(folder / "a.csv"), "--encoding");
  CHECK(read_problems(folder / "a.csv", "", "cp1252").at(0).prompt.starts_with("café"));
  CHECK(read_traces(std::array{folder / "a.csv"}, "", "cp1252").at(0).think == "€");
}
