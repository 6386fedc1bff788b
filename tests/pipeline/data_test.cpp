#include <random>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using Words = std::vector<std::string>;

namespace {

std::vector<Row> problems_in(const std::string& name, const std::string& bytes) {
  const TemporaryFolder folder;
  create_directories((folder / name).parent_path());
  write_bytes(folder / name, bytes);
  return read_problems(folder / name);
}

Row problem(const json& fields, const std::string& name = "data.jsonl") {
  return problems_in(name, fields.dump()).at(0);
}

Row trace_in(const std::string& name, const std::string& bytes) {
  const TemporaryFolder folder;
  write_bytes(folder / name, bytes);
  return read_traces(std::array{folder / name}).at(0);
}

/// By way of the teacher's file, as `score` gets it. -1 if the row is not graded.
double score(const Row& row, const std::string& reply) {
  return grade(trace_in("teacher.jsonl", row.json()), reply).value_or(-1);
}

double score(const json& answer, const std::string& task, const std::string& reply) {
  return score(problem({{"context", "c"}, {"question", "q"}, {"answer", answer}, {"task", task}}), reply);
}

Words answers_in(const std::string& table) {
  Words answers;
  for (const Row& row : problems_in("a.csv", table)) answers.push_back(json::parse(row.answer));
  return answers;
}

std::string as_lines(const std::vector<json>& rows) {
  std::string lines;
  for (const json& row : rows) lines += row.dump() + "\n";
  return lines;
}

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

/// Writes a teacher's output as kvpress 0.1 did, with the `cells` and `answers` just as they stand in the data.
void write_as_first_release(const std::filesystem::path& out, const std::string& settings, std::vector<Row> rows,
                            const std::vector<json>& cells, const std::vector<json>& answers,
                            const std::string& reply) {
  for (Row& row : rows) {
    row.input = cells.at(row.index).dump();
    row.answer = answers.at(row.index).dump();
    row.teacher_text = reply;
  }
  RowFile file(out, {}, settings, rows);
  for (const Row& row : rows) file.write(row);
}

json longbench(const std::string& task, const std::string& input, const Words& answers) {
  return {{"context", "The cat is Rex."},
          {"input", input},
          {"answers", answers},
          {"dataset", task},
          {"all_classes", nullptr}};
}

const json longbench_v2{{"context", "The cat is Rex."},
                        {"question", "Its name?"},
                        {"choice_A", "Rex"},
                        {"choice_B", "Tom"},
                        {"choice_C", "Sam"},
                        {"choice_D", "Max"},
                        {"answer", "A"}};

}  // namespace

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
  CHECK(score(problem(row, "mine/validation.jsonl"), "77") == 0);
  CHECK(score(problem(row, "mine/validation.jsonl"), "7") == 0.5);
}

TEST_CASE("a blank reference matches nothing") {
  for (const char* const task : {"qa_1", "niah", "mine"}) {
    CHECK(score({"", "zzz", " ", nullptr}, task, "null and any reply") == 0);
    CHECK(score({"", "zzz"}, task, "zzz") == 1);
    CHECK(score("\u200b", task, "any reply") == 0);
    CHECK(score("['']", task, "[''] or any reply") == -1);
  }
}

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
  CHECK(answers_in("problem,answer\np,\"1,2\"\np,5\n") == Words{"1,2", "5"});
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
  CHECK((trace.think == "t" && trace.student_text == "4" && json::parse(trace.meta)["mem_len"] == 8));
}

TEST_CASE("problems and traces open in a named encoding") {
  const TemporaryFolder folder;
  write_bytes(folder / "a.csv", "problem,think\ncaf\xE9,\x80\n");
  CHECK_REFUSED(read_problems(folder / "a.csv"), "--encoding");
  CHECK(read_problems(folder / "a.csv", "", "cp1252").at(0).prompt.starts_with("café"));
  CHECK(read_traces(std::array{folder / "a.csv"}, "", "cp1252").at(0).think == "€");
}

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

TEST_CASE("eval asks what the rows ask, and refuses those that it cannot score") {
  const TemporaryFolder folder;
  const auto eval = [&](const std::string& name, const std::string& bytes) {
    create_directories((folder / name).parent_path());
    write_bytes(folder / name, bytes);
    return Words{"eval", "--model", tiny_model("qwen3"),     "--dtype", "float32", "--data", folder / name, "--press",
                 "none", "--out",   folder / (name + ".out")};
  };
  const auto first_sample = [&](const std::string& name, const std::string& bytes) {
    output_of(eval(name, bytes));
    return read_json_lines(folder / (name + ".out/samples.jsonl")).at(0);
  };
  const std::string reply = tiny().answer(tiny().compress("The cat is Rex."), "\n\nIts name?", {{6}}).text;
  json row = longbench("mine", "Its name?", {"never said", reply});
  row["Max New Tokens"] = "6.0";
  const json sample = first_sample("v1.jsonl", row.dump());
  CHECK((sample["text"] == reply && sample["score"] == 1 && sample["task"] == "mine"));

  const json ruler{{"input", "The cat is Rex."},
                   {"question", "\n\nIts name?"},
                   {"outputs", {"never said", reply}},
                   {"max_new_tokens", 6}};
  CHECK(first_sample("qa_1/validation.jsonl", ruler.dump())["score"] == 1);

  check_refused(eval("summary.jsonl", longbench("qmsum", "Sum up", {"x"}).dump()), "scores qmsum by ROUGE");
  check_refused(eval("blank.csv", "context,answer\nc,x\nc,\"['', ' ']\"\n"), "line 3: answer is an empty list");
  check_refused(eval("bare.csv", "context,input,answers,dataset\n,q,x,musique\n"), "context is missing");
  check_refused(eval("none.csv", "context,question\nc,q\n"), "cannot be scored");
}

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
  for (const char* const reply : {"New York", "He lives in New York now."}) CHECK(score(passage, reply) == 1);
  for (const char* const reply : {"York", "Rome or New York", "(C) New York", ""}) CHECK(score(passage, reply) == 0);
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

TEST_CASE("eval grades choices and alternatives as the teacher does") {
  const TemporaryFolder folder;
  const Words cities{"Rome", "Paris"};
  const std::vector<std::tuple<json, std::string, double>> cases{
      {{{"options", cities}, {"answer", "Paris"}}, "B", 1},
      {{{"options", cities}, {"answer", "B"}}, "It is Paris.", 1},
      {{{"choices", cities}, {"answer", 0}}, "B", 0},
      {{{"choices", {"1", "2", "3"}}, {"answer", 1}}, "(B) 2", 1},
      {{{"choices", {"1", "2", "3"}}, {"answer", 2}}, "(B) 2", 0},
      {{{"answers", {"2", "two"}}}, "two", 1},
      {{{"answers", {{"text", {"2", "two"}}, {"answer_start", {0, 5}}}}}, "two", 1},
      {{{"outputs", {"7", "seven"}}}, "7", 0.5}};
  std::vector<json> rows;
  for (const auto& [fields, reply, expected] : cases) {
    rows.push_back({{"context", "c"}, {"question", "q"}, {"max_new_tokens", 1}});
    rows.back().update(fields);
  }
  write_bytes(folder / "a.jsonl", as_lines(rows));
  const Words eval{"eval", "--model", tiny_model("qwen3"), "--data", folder / "a.jsonl", "--press",
                   "none", "--out",   folder / "out"};
  output_of(eval);
  // A rerun grades the stored replies again.
  std::vector<json> samples = read_json_lines(folder / "out/samples.jsonl");
  REQUIRE(samples.size() == 2 * cases.size());  // The uncompressed baseline, and the press
  for (json& sample : samples) sample["text"] = std::get<std::string>(cases.at(sample["sample"]));
  write_bytes(folder / "out/samples.jsonl", as_lines(samples));
  output_of(eval);
  for (const json& sample : read_json_lines(folder / "out/samples.jsonl")) {
    CAPTURE(sample);
    CHECK(sample["score"] == std::get<double>(cases.at(sample["sample"])));
  }
}

TEST_CASE("rows that hold their cells as written resume, and are graded rightly or with a warning") {
  const TemporaryFolder folder;
  std::vector<json> accuracies;
  Words score_all{"score", "--json"};
  // Each is a run of its own, by its seed.
  const auto resumes = [&](const std::string& data, const std::vector<json>& cells, const std::vector<json>& answers,
                           const std::string& reply, const json& accuracy) {
    CAPTURE(data);
    const std::filesystem::path out = folder / std::to_string(accuracies.size());
    const std::string settings = json{{"seed", accuracies.size()}}.dump();
    write_as_first_release(out, settings, problems_in("data", data), cells, answers, reply);
    const RowFile resumed(out, {}, settings, problems_in("data", data));
    CHECK(resumed.pending().empty());
    accuracies.push_back(accuracy);
    score_all.push_back(resumed.path());
  };
  resumes("problem;answer\np;8,5\n", {{{"problem", "p"}, {"answer", "8,5"}}}, {"8,5"}, "\\boxed{5, 8}", 1);
  CHECK_REFUSED(RowFile(folder / "0", {}, R"({"seed": 0})", problems_in("data", "problem;answer\np;8,6\n")),
                R"("answer" changed)");
  for (const auto& [truth, low, high, reply] :
       std::vector<std::array<std::string, 4>>{{"1200", "1,140", "1,260", "1150"}, {"2,5", "2,375", "2,625", "2.6"}}) {
    resumes(fmt::format("Patient Note,Question,Ground Truth Answer,Lower Limit,Upper Limit\nn,q,{:?},{:?},{:?}\n",
                        truth, low, high),
            {{{"Patient Note", "n"},
              {"Question", "q"},
              {"Ground Truth Answer", truth},
              {"Lower Limit", low},
              {"Upper Limit", high}}},
            {truth}, reply, 1);
  }
  const json squad{{"context", "c"}, {"question", "q"}, {"answers", {{"text", {"2", "two"}}}}};
  resumes(squad.dump(), {squad}, {""}, "two", 1);
  const json ruler{{"input", "How many?"}, {"outputs", {"7", "seven"}}};
  resumes(ruler.dump(), {ruler}, {ruler["outputs"]}, "7", 0.5);
  const auto indexed = [](int index) { return json{{"question", "q"}, {"options", {"x", "y"}}, {"answer", index}}; };
  const std::vector<json> from_zero{indexed(1), indexed(0), indexed(1), indexed(1)};
  resumes(as_lines(from_zero), from_zero, {1, 0, 1, 1}, "B", 0.75);

  const std::string settings = json{{"seed", accuracies.size()}}.dump();
  write_as_first_release(folder / "open", settings, {problem(indexed(0))}, {indexed(1)}, {1}, "B");
  accuracies.emplace_back();
  score_all.push_back(folder / "open.rank0.jsonl");

  const Outcome outcome = run_program(score_all);
  CHECK_THAT(outcome.err, ContainsSubstring(R"("8,5" count as two numbers)") && ContainsSubstring("name no task") &&
                              ContainsSubstring("right choice is not known"));
  write_bytes(folder / "printed", outcome.out);
  const std::vector<json> lines = read_json_lines(folder / "printed");
  CHECK(lines.size() == accuracies.size());
  for (const json& line : lines) {
    CAPTURE(line);
    CHECK(line["accuracy"] == accuracies.at(line["settings"]["seed"]));
  }
}
