#include <kvpress/ops/kernels.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// A recorded layer may be null, or hold only counts.
void check_kept(const Session& session, const json& expected) {
  const KeptTokens kept = session.kept();
  REQUIRE(kept.size() == expected.size());
  for (size_t layer = 0; layer < kept.size(); ++layer) {
    for (size_t head = 0; head < expected[layer].size(); ++head) {
      const json& own = expected[layer][head];
      CHECK(own == (own.is_number() ? json(kept[layer][head].size()) : json(kept[layer][head])));
    }
  }
}

AnyPress press_of(const json& recorded) {
  std::filesystem::current_path(source_dir() / "tests/fixtures/conformance");
  const json& ratio = recorded["compression_ratio"];
  return make_press(recorded["press"].is_null() ? "none" : recorded["press"].get<std::string>(),
                    ratio.is_null() ? std::nullopt : std::optional(Budget::ratio(ratio)));
}

Answer answer_to(const Pipeline& pipeline, const Context& context, const json& recorded) {
  return pipeline.answer(context, recorded["question"].get<std::string>(),
                         {.generate = {.max_new_tokens = std::ssize(recorded["token_ids"])}});
}

void check_case(const Pipeline& pipeline, const json& recorded) {
  CAPTURE(recorded["model"], recorded["press"]);
  const Context context = pipeline.compress(recorded["context"].get<std::string>(), press_of(recorded));
  if (recorded.contains("kept")) check_kept(context.session, recorded["kept"]);
  const Answer answer = answer_to(pipeline, context, recorded);
  CHECK(context.tokens() == recorded["context_tokens"]);
  CHECK(json(answer.tokens) == recorded["token_ids"]);
  CHECK(json(answer.text) == recorded["text"]);
  CHECK(max_difference(answer.logprobs, recorded["logprobs"].get<std::vector<float>>()) < 5e-3);
  if (recorded.contains("kept_at_end")) check_kept(answer.session, recorded["kept_at_end"]);
}

}  // namespace

TEST_CASE(
    "the cases recorded from transformers, the Python package and the papers' code, with kernels and with twins") {
  const bool with_kernels = GENERATE(true, false);
  if (with_kernels && ops::active_kernels() == ops::Kernels::reference) return;
  // A GPU leaves some ops to their twins.
  const ops::Kernels kernels = device().is_cpu() ? ops::Kernels::tuned : ops::Kernels::automatic;
  const ops::KernelScope scope(with_kernels ? kernels : ops::Kernels::reference);
  for (const char* const file : {"cases.jsonl", "cases_with_assets.jsonl", "cases_from_papers.jsonl"}) {
    for (const json& recorded : not_empty(read_json_lines(source_dir() / "tests/fixtures/conformance" / file)))
      check_case(tiny(recorded["model"]), recorded);
  }
}

TEST_CASE("random presses follow the Python package's distributions") {
  for (const json& recorded :
       not_empty(read_json_lines(source_dir() / "tests/fixtures/conformance/distributions.jsonl"))) {
    CAPTURE(recorded["press"]);
    const AnyPress press = press_of(recorded);
    const auto runs = recorded["runs"].get<uint64_t>();
    const auto expected = at::tensor(recorded["mean"].get<std::vector<double>>());
    at::Tensor mean = at::zeros_like(expected);
    for (uint64_t seed = 0; seed < runs; ++seed) {
      const Context context =
          tiny().compress(recorded["context"].get<std::string>(), press, {.session = {.seed = seed}});
      if (press->schedule().decoding) {
        mean += answer_to(tiny(), context, recorded).logprobs.back() / static_cast<double>(runs);
        continue;
      }
      const at::Tensor last_head = at::tensor(context.session.kept().back().back());
      mean.index_add_(0, last_head, at::full(last_head.sizes(), 1.0 / static_cast<double>(runs), at::kDouble));
    }
    // Two means of one distribution differ by twice its variance over the runs, in the mean square.
    const double expected_square = 2 * recorded["variance"].get<double>() / static_cast<double>(runs);
    CHECK((mean - expected).square().mean().item<double>() < expected_square * (expected.numel() == 1 ? 9 : 1.5));
  }
}

TEST_CASE("the real model agrees with transformers and the Python package") {
  const Pipeline pipeline = Pipeline::load(real_model_folder(), {at::kFloat, {device()}});
  for (json recorded : not_empty(read_json_lines(source_dir() / "tests/fixtures/oracle/real_model.jsonl"))) {
    recorded["context"] = read_text_file(source_dir() / "examples/data/handbook.txt");
    check_case(pipeline, recorded);
  }
}
