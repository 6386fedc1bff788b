#include "sweep/sweep_runs.hpp"

using namespace kvpress;
using namespace kvpress::test;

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

  check_refused(eval("mine/validation.jsonl", ruler.dump()), "line 1: the row has several outputs but no task");
  for (const char* const table : {"context,answer\nc,\"8,5\"\n", "problem,answer\np,\"8,5\"\n"})
    check_refused(eval("commas.csv", table), "line 2: the answer \"8,5\" may be one number or two");

  check_refused(eval("summary.jsonl", longbench("qmsum", "Sum up", {"x"}).dump()), "scores qmsum by ROUGE");
  check_refused(eval("blank.csv", "context,answer\nc,x\nc,\"['', ' ']\"\n"), "line 3: answer is an empty list");
  check_refused(eval("bare.csv", "context,input,answers,dataset\n,q,x,musique\n"), "context is missing");
  check_refused(eval("none.csv", "context,question\nc,q\n"), "cannot be scored");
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
      {{{"outputs", {"7", "seven"}}, {"task", "all"}}, "7", 0.5}};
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
