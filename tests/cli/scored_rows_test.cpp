// Every row of a job is answered by one process, and is counted once in its run's score.
#include "support/place.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("whole numbers of any length keep their digits through teacher and score") {
  const Place place;
  const std::string number = "123456789012345678901234567890";
  write_bytes(place.folder / "problems.jsonl",
              fmt::format(R"({{"problem": "One?", "answer": {0}, "id": [-{0}, 18446744073709551615]}})", number));
  place.must(teacher());
  json row = place.rows("out/teacher.rank0.jsonl").at(0);
  CHECK(row["answer"] == number);
  CHECK(row["meta"]["input"]["id"] == json{"-" + number, UINT64_MAX});
  for (const std::string& reply : {number, number.substr(0, 17) + std::string(13, '0')}) {
    row["teacher_text"] = "</think>\\boxed{" + reply + "}";
    row["meta"].update({{"thinking", "finished"}, {"truncated", false}});
    place.write_rows("graded.jsonl", {row});
    place.must({"score", "graded.jsonl", "--out", "scores"});
    CHECK(read_json(place.folder / "scores/grades.json").at(0)["grade"] == (reply == number ? 1 : 0));
  }
}

TEST_CASE("score skips its own output") {
  const Place place;
  place.write_rows("problems.jsonl", {{{"key", 1}, {"prompt", "Say hi"}, {"instruction_id_list", {"a"}}},
                                      {{"question_id", "q"}, {"question_content", "Sort"}}});
  place.must(teacher());
  const std::string first = place.must({"score", "--json", "out/teacher.rank0.jsonl"}).out;
  write_bytes(place.folder / "out/scores.jsonl", first);
  Words all{"score", "--json"};
  for (const auto& entry : std::filesystem::directory_iterator(place.folder / "out"))
    all.push_back("out/" + entry.path().filename().string());
  REQUIRE(all.size() == 2 + 4);
  CHECK(place.must(all).out == first);
  place.refuses(all + Words{"problems.jsonl"}, "think is missing");
}

TEST_CASE("score and the student say which ranks and how many rows are missing") {
  const Place place;
  for (const char* const rank : {"0", "1", "2", "3"})
    place.must(teacher() + Words{"--rank", rank, "--world-size", "4"});
  const auto warnings = [&](const std::vector<int>& ranks) {
    Words words{"score"};
    for (const int rank : ranks) words.push_back(fmt::format("out/teacher.rank{}.jsonl", rank));
    return place.must(words).err;
  };
  CHECK_THAT(warnings({0, 1, 2, 3}), !ContainsSubstring("warning"));  // The last had no rows.
  CHECK_THAT(warnings({0, 2, 3}), ContainsSubstring("rank 1 of 4 is missing") && ContainsSubstring("2 of the run's 3"));
  CHECK_THAT(place.must(student()).err, ContainsSubstring("ranks 1, 2 of 4 are missing"));
  write_bytes(place.folder / "out/teacher.rank2.jsonl", "");
  CHECK_THAT(warnings({0, 1, 2, 3}), ContainsSubstring("rank 2 of 4 is missing"));
}

TEST_CASE("score tells apart runs that differ in anything") {
  const Place place;
  place.must(teacher());
  place.must(student("base"));
  place.must(student("type") + Words{"--cache-dtype", "int4"});
  place.must(student("seed") + Words{"--seed", "7"});
  place.must(teacher("model", "out/../problems.jsonl", "repeat"));
  place.write_rows("other.jsonl", {{{"problem", "Four?"}, {"answer", 4}}});
  place.must(teacher("model", "other.jsonl", "data"));
  scale_tensors(place.folder / "model/model.safetensors");
  place.must(student("weights"));

  for (const auto& [one, other, sign] :
       std::vector<std::array<std::string, 3>>{{"base", "type", "cache_dtype=int4"},
                                               {"base", "seed", "seed=7"},
                                               {"base", "weights", "weights="},
                                               {"repeat", "data", "data=other.jsonl"}}) {
    const Words files{one + ".rank0.jsonl", other + ".rank0.jsonl"};
    const std::vector<json> lines = place.scores(files);
    REQUIRE(lines.size() == 2);
    CHECK((lines[0]["differs_in"].size() == 1 && lines[0]["differs_in"] != lines[1]["differs_in"]));
    CHECK_THAT(place.must(Words{"score"} + files).out, ContainsSubstring(sign));
  }
  CHECK(place.scores({"out/teacher.rank0.jsonl", "repeat.rank0.jsonl"}).size() == 1);
}

TEST_CASE("a Slurm job's script is one process, and its steps share the rows") {
  const auto [variables, rows] = GENERATE(table<std::string, size_t>({{"", 3},
                                                                      {"SLURM_STEP_ID=4294967290", 3},
                                                                      {"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", 2},
                                                                      {"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", 3},
                                                                      {"RANK=0 WORLD_SIZE=3", 1}}));
  const Place place;
  place.must(teacher(), "export SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 " + variables);
  CHECK(place.rows("out/teacher.rank0.jsonl").size() == rows);
}

TEST_CASE("a row that is too long stops no other, and counts as not answered") {
  const Place place;
  place.patch("model/config.json", {{"max_position_embeddings", 200}});
  place.write_rows("problems.jsonl", {{{"problem", "One?"}, {"answer", 1}},
                                      {{"problem", std::string(500, '~')}, {"answer", 2}},
                                      {{"problem", "Three?"}, {"answer", 3}}});
  for (const char* const rank : {"0", "1"})  // The second has only the long row.
    place.must(teacher("model", "problems.jsonl", "ranks") + Words{"--rank", rank, "--world-size", "2"});
  CHECK_THAT(place.must(teacher()).err,
             ContainsSubstring("problems.jsonl, line 2") && ContainsSubstring("maximum length"));
  CHECK(place.scores({"out/teacher.rank0.jsonl"}).at(0)["unanswered"] == 1);

  std::vector<json> traces = place.rows("out/teacher.rank0.jsonl");
  traces.back()["think"] = std::string(500, '~');
  place.write_rows("out/teacher.rank0.jsonl", traces);
  CHECK_THAT(place.must(student()).err, ContainsSubstring("teacher.rank0.jsonl, line 3"));
  CHECK_THAT(place.must(student()).err, ContainsSubstring("is complete"));

  std::vector<json> answers = place.rows("out/student.rank0.jsonl");
  answers.back()["student_text"] = answers.back()["answer"].dump();
  place.write_rows("out/student.rank0.jsonl", answers);
  const json score = place.scores({"out/student.rank0.jsonl"}).at(0);
  CHECK((score["rows"] == 3 && score["unanswered"] == 2 && score["accuracy"] == 1.0 / 3));
  CHECK(score["kept_per_head"] == answers.back()["meta"]["kept_per_head"]);
  CHECK_THAT(place.must({"score", "out/student.rank0.jsonl"}).err, ContainsSubstring("2 of 3 rows were not answered"));
}
