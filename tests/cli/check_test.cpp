#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("check runs the contract checker, with a model's shape for a press that has assets") {
  CHECK(output_of({"check", "--press", "h2o", "decoding(adakv(rkv))"}) == "h2o: ok\ndecoding(adakv(rkv)): ok\n");
  const std::string spec = sample_specs().at("triattention");
  CHECK(json::parse(output_of({"check", "--press", spec, "--model", tiny_model("qwen3"), "--json"})) ==
        json{{"press", spec}, {"faults", json::array()}});
  check_refused({"check", "--press", spec}, "needs the --model");
  check_refused({"check", "--press", "h2o", "h3o"}, "h3o");
  check_refused({"check"}, "give a --press");
}

TEST_CASE("check tries each press of a plugin, and fails if one breaks the contract") {
  const Outcome outcome = run_program({"check", "--plugin", binary_dir() / "tests/libtwo_presses.so"});
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.out,
             ContainsSubstring("fading_attention: ok\n") && ContainsSubstring("unseeded: FAILED\n    forks"));
  CHECK_THAT(outcome.err, ContainsSubstring("1 of 2"));
}
