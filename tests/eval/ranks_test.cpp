#include "eval/sweep_runs.hpp"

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

/// Each press's replies and losses, whatever the order of the samples.
std::multiset<json> replies(const Sweep& sweep) {
  std::multiset<json> all;
  for (const json& line : sweep.lines())
    all.insert(json::array({line["spec"], line["task"], line["text"], line["kl"]}));
  return all;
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
  check_refused(shared.command(needles("3") + as_rank(3, 3)), "outside a world");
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
  const Sweep at_once;
  at_once.run(needles("4", tasks));

  const Sweep grown;
  grown.run(needles("1", tasks));
  const std::string first = read_bytes(grown.folder / "out/samples.jsonl");
  for (const char* const samples : {"2", "4", "4"}) grown.run(needles(samples, tasks));
  CHECK(read_bytes(grown.folder / "out/samples.jsonl").starts_with(first));
  CHECK(replies(grown) == replies(at_once));
  CHECK(grown.results().at(0)["samples"] == at_once.results().at(0)["samples"]);
  check_refused(grown.command(needles("3", tasks)), "samples was 4, and is now 3");
}
