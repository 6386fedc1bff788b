#include "sweep/sweep_runs.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

namespace {

Words needles(const char* samples, const char* tasks = "needle,multi_key") {
  return {"--task",  tasks,   "--context-tokens", "150",      "--samples", samples, "--max-new-tokens", "2",
          "--press", "knorm", "random",           "--budget", "20"};
}

Words as_rank(int rank, int world_size) {
  return {"--rank", std::to_string(rank), "--world-size", std::to_string(world_size)};
}

}  // namespace

TEST_CASE("ranks of eval give what one process does, and the last of them writes the results") {
  const Sweep alone;
  alone.run(needles("3"));

  const Sweep shared;
  const Outcome first = shared.run(needles("3") + as_rank(2, 3));
  CHECK_THAT(first.err, ContainsSubstring("the other 4 of 6 samples"));
  CHECK((first.out.empty() && !exists(shared.folder / "out/results.jsonl")));
  SECTION("one after another") {
    for (const int rank : {0, 1}) shared.run(needles("3") + as_rank(rank, 3));
  }
  SECTION("with another world size") {
    for (const int rank : {1, 0}) shared.run(needles("3") + as_rank(rank, 2));
  }
  SECTION("finished by one process") { shared.run(needles("3")); }
  CHECK(shared.outcomes() == alone.outcomes());
  CHECK(shared.lines().size() == alone.lines().size());
  CHECK(shared.results().at(0)["kl"] == alone.results().at(0)["kl"]);
  shared.refuses(needles("3") + as_rank(3, 3), "outside a world");
}

TEST_CASE("ranks of eval that run at once share the folder") {
  const Sweep alone;
  output_of(alone.command(needles("3")));
  const Sweep shared;
  const Outcome outcome = run_program(shared.command(needles("3")), "",
                                      R"(for r in 0 1 2; do RANK=$r WORLD_SIZE=3 "$@" & done; wait; exit)");
  CHECK_THAT(outcome.err, !ContainsSubstring("error"));
  CHECK(shared.outcomes() == alone.outcomes());
  CHECK(shared.results().size() == 2);
}

TEST_CASE("what a killed rank has measured is taken in once") {
  const Sweep sweep;
  sweep.run(needles("2"));
  const auto whole = sweep.outcomes();
  const std::vector<json> lines = sweep.lines();
  sweep.file("out/samples.jsonl", as_lines({lines.begin(), lines.begin() + 6}));
  sweep.file("out/samples.rank1.jsonl", as_lines({lines.begin() + 3, lines.begin() + 9}) + R"({"spec": "cut)");
  sweep.run(needles("2"));
  CHECK(sweep.outcomes() == whole);
  CHECK((sweep.lines().size() == lines.size() && sweep.lines().at(8) == lines.at(8)));
  CHECK(!exists(sweep.folder / "out/samples.rank1.jsonl"));
}

TEST_CASE("a finished sweep takes more samples, and keeps those that it has") {
  const char* const tasks = GENERATE("needle", "needle,multi_key");
  const Sweep grown;
  grown.run(needles("1", tasks));
  const std::string first = read_bytes(grown.folder / "out/samples.jsonl");
  const size_t lines_a_sample = grown.lines().size();
  for (const char* const samples : {"2", "4", "4"}) grown.run(needles(samples, tasks));
  CHECK(read_bytes(grown.folder / "out/samples.jsonl").starts_with(first));
  CHECK(grown.lines().size() == 4 * lines_a_sample);
  grown.refuses(needles("3", tasks), "samples was 4, and is now 3");
}

TEST_CASE("a sweep over a file that grew gives what a new one of its size does") {
  std::vector<json> rows;
  for (const char* const name : {"Rex", "Tom", "Ada"})
    rows.push_back({{"context", fmt::format("The cat is called {}.", name)}, {"question", "Who?"}, {"answer", name}});
  const auto run = [&](const Sweep& sweep, const char* samples) {
    sweep.run({"--data", sweep.file("rows.jsonl", as_lines(rows)), "--samples", samples, "--max-new-tokens", "2",
               "--press", "random(budget=9)"});
  };
  const Sweep grown;
  for (const char* const samples : {"1", "3"}) run(grown, samples);
  const Sweep at_once;
  run(at_once, "3");
  CHECK(grown.outcomes() == at_once.outcomes());
}
