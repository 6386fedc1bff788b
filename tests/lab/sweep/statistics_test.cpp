#include "sweep/sweep_runs.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

namespace {

/// A finished sweep whose stored replies the test chooses, as eval grades those anew.
struct StagedSweep : Sweep {
  /// Of one press: it is right on the samples [first, end).
  struct Staged {
    int first = 0;
    int end = 0;
    double kl = 0;
    int cache_bytes = 1000;
  };

  Words flags;
  std::vector<json> measured;

  StagedSweep(int samples, const Words& presses, int questions_per_context = 1) {
    std::vector<json> rows;
    rows.reserve(samples);
    for (int i = 0; i < samples; ++i) {
      rows.push_back({{"context", fmt::format("The <i>cat</i> {} is called Rex.", i / questions_per_context)},
                      {"question", fmt::format("Question {}?", i)},
                      {"answer", "Rex"},
                      {"max_new_tokens", 1}});
    }
    flags = Words{"--data", file("rows.jsonl", as_lines(rows)), "--budget", "9", "--press"} + presses;
    run(flags);
    measured = lines();
  }

  /// The KL of odd samples is three times that of even ones.
  std::vector<json> results_for(const std::map<std::string, Staged>& by_press) const {
    std::vector<json> staged = measured;
    for (json& line : staged) {
      const auto spec = line["spec"].get<std::string>();
      const Staged& own = by_press.at(spec.substr(0, spec.find('(')));
      const int sample = line["sample"];
      line.update({{"text", sample >= own.first && sample < own.end ? "Rex" : "<script>Tom"},
                   {"kl", own.kl * (sample % 2 == 0 ? 0.5 : 1.5)},
                   {"cache_bytes", own.cache_bytes},
                   {"hit_token_limit", sample < own.first}});
    }
    file("out/samples.jsonl", as_lines(staged));
    run(flags);
    return results();
  }
};

}  // namespace

TEST_CASE("a result has its paired change and its KL with intervals, and counts the answers that were cut") {
  const StagedSweep sweep(40, {"knorm"});
  const json result = sweep.results_for({{"uncompressed", {0, 30}}, {"knorm", {12, 32, 0.2}}}).at(0);
  // 2 gains and 12 losses. Bonett and Price add one to each: (3 − 13) / 42 ± z √((16 / 42 − (10 / 42)²) / 42).
  CHECK_THAT(result["score_change"].get<double>(), WithinAbs(-0.25, 1e-12));
  CHECK_THAT(result["score_change_low"].get<double>(), WithinAbs(-0.41031, 1e-4));
  CHECK_THAT(result["score_change_high"].get<double>(), WithinAbs(-0.06588, 1e-4));
  // Student's t for 39 degrees of freedom is 2.0227, and the standard error is 0.1 / √39.
  CHECK_THAT(result["kl_low"].get<double>(), WithinAbs(0.2 - 0.032389, 1e-5));
  CHECK_THAT(result["kl_high"].get<double>(), WithinAbs(0.2 + 0.032389, 1e-5));
  CHECK(result["hit_token_limit"] == 12);

  const std::string page = read_bytes(sweep.folder / "out/report.html");
  CHECK_THAT(page,
             ContainsSubstring("&lt;script&gt;Tom") && !ContainsSubstring("<script") && !ContainsSubstring("<i>cat"));
  for (const char* const changed : {"Question 11?", "Question 31?"})
    CHECK(page.find(changed) < page.find("Question 12?"));
  for (const char* const chart : {"out/quality.svg", "out/divergence.svg"})
    CHECK_THAT(read_bytes(sweep.folder / chart), ContainsSubstring(R"(class="bar")"));
}

TEST_CASE("a press is best only if it is above chance, and clearly better than all that are as small") {
  const StagedSweep sweep(40, {"knorm", "keydiff", "random"});
  using Staged = StagedSweep::Staged;
  const auto best = [&](Staged knorm, Staged keydiff, Staged random) {
    Words names;
    for (const json& result :
         sweep.results_for({{"uncompressed", {0, 36}}, {"knorm", knorm}, {"keydiff", keydiff}, {"random", random}})) {
      if (result["best_trade_off"]) names.push_back(result["press"]);
    }
    return names;
  };
  CHECK(best({0, 30, 0.1}, {0, 15, 0.1}, {0, 5, 0.1}) == Words{"knorm"});
  CHECK(best({0, 30, 0.1}, {0, 15, 0.1, 500}, {0, 5, 0.1}) == Words{"knorm", "keydiff"});
  CHECK(best({0, 30, 0.1}, {0, 29, 0.1, 1010}, {0, 5, 0.1}).empty());
  CHECK(best({0, 30, 0.2}, {0, 29, 0.1}, {0, 5, 0.1}) == Words{"keydiff"});
  CHECK(best({0, 22, 0.1}, {0, 5, 0.1}, {0, 20, 0.1}).empty());
  CHECK(best({0, 5, 0.1}, {0, 5, 0.1}, {0, 30, 0.1}).empty());
  CHECK(best({0, 2, 0.1, 500}, {0, 0, 0.5}, {0, 0, 0.5}).empty());
  CHECK(best({0, 22, 0.1}, {0, 5, 0.1}, {0, 20, 0.1, 2000}).empty());
}

TEST_CASE("questions about one context are one cluster, also where each is compressed with it") {
  const Words presses = GENERATE(Words{"knorm"}, Words{"knorm", "--query-aware"});
  const json result =
      StagedSweep(12, presses, 3).results_for({{"uncompressed", {0, 12}}, {"knorm", {0, 6, 0.6}}}).at(0);
  CHECK(result["contexts"] == 4);
  // Wilson's interval for 2 of 4. The contexts' mean KL is 0.5 or 0.7, and t for 3 degrees of freedom is 3.182.
  CHECK_THAT(result["score_low"].get<double>(), WithinAbs(0.1500, 1e-4));
  CHECK_THAT(result["kl_high"].get<double>(), WithinAbs(0.6 + 3.182 * 0.1 / std::sqrt(3), 1e-6));
  CHECK(result["score_change_high"] > 0);

  const json lone = StagedSweep(6, presses, 6).results_for({{"uncompressed", {0, 6}}, {"knorm", {0, 6, 0.6}}}).at(0);
  CHECK((lone["kl_low"] == 0 && lone["kl_high"].is_null()));
}

TEST_CASE("undecided replies are counted and shown") {
  const Sweep sweep;
  const Words flags{"--data", sweep.file("rows.jsonl", R"({"problem": "p", "answer": 7, "max_new_tokens": 1})")};
  sweep.run(flags);
  std::vector<json> lines = sweep.lines();
  lines.back().update({{"text", "It is 5 or 7."}, {"hit_token_limit", false}});
  sweep.file("out/samples.jsonl", as_lines(lines));
  CHECK_THAT(sweep.run(flags).out, ContainsSubstring("undecided"));
  CHECK((sweep.results().at(0)["undecided"] == 1 && sweep.results().at(0)["score"] == 0));
  CHECK_THAT(read_bytes(sweep.folder / "out/report.html"), ContainsSubstring("undecided: 5 | 7"));
}

TEST_CASE("a press that has beaten no other is not best") {
  const StagedSweep sweep(10, {"knorm"});
  CHECK(sweep.results_for({{"uncompressed", {0, 10}}, {"knorm", {0, 10}}}).at(0)["best_trade_off"] == false);
}
