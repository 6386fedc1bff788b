// What a GPU does for a whole batch at once, against the CPU, which does it sequence by sequence.
#include <kvpress/presses/filtering.hpp>
#include <kvpress/presses/knorm.hpp>

#include "pretend_gpu/decoding.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;

namespace {

const Model& model_on_cpu() {
  static const Model model = Model::load(tiny_model("qwen3"), {at::kFloat});
  return model;
}

/// Has knorm's place among the classes, but not its promise: its scores are positions.
struct NewestFirst : Press<NewestFirst, KnormPress> {
  static constexpr std::string_view name = "newest_first";
  at::Tensor score(const LayerView& view) const override { return view.positions().to(at::kFloat); }
};

/// A value above 99 scores NaN.
struct Brittle : ScorerPress<Brittle> {
  static constexpr std::string_view name = "brittle";
  Needs needs() const override { return {.entrywise = true}; }
  bool scores_any_sequence() const override { return true; }
  at::Tensor score(const LayerView& view) const override { return (99 - view.values().select(2, 0)).sqrt(); }
};

}  // namespace

TEST_CASE("presses that act on a batch together keep what each would keep alone") {
  const std::string kvzap = "kvzap(path=" + asset("kvzap-mlp") + ")";
  const AnyPress press =
      GENERATE_COPY(make_press("dms(" + kvzap + ", threshold=0, sliding_window_size=6, decoding=true)"),
                    make_press("dms(" + kvzap + ", threshold=0, sliding_window_size=0, decoding=true)"),
                    make_press("filtering(knorm)"), make_press("uniform_filtering(" + kvzap + ")"),
                    make_press("decoding(snapkv(window_size=3), target_size=8, compression_interval=4)"),
                    make_press("decoding(" + kvzap + ", target_size=8, compression_interval=4)"),
                    AnyPress(FilteringPress(NewestFirst())));
  CAPTURE(press.spec());
  const auto run = [&](const Model& model) {
    std::vector<Session> sessions;
    sessions.push_back(prefilled(model, press, 2));
    sessions.push_back(prefilled(model, press, 90, {RowType::int8}));
    sessions.push_back(prefilled(model, make_press("filtering(knorm, target_compression_ratio=0.9)"), 9));
    sessions.push_back(prefilled(model, press, 12, {.protected_tokens = 14}));
    const at::Tensor logits = logits_of_steps(model, sessions, {2, 4, 4, 4, 4, 4, 4});
    std::vector<KeptTokens> kept;
    for (const Session& session : sessions) kept.push_back(session.kept());
    return std::pair{logits, kept};
  };
  const auto [logits, kept] = run(tiny().model());
  const auto [expected_logits, expected_kept] = run(model_on_cpu());
  CHECK(kept == expected_kept);
  CHECK(max_difference(logits, expected_logits) < 0.05);
}

TEST_CASE("a NaN score costs only its own sequence of a batch") {
  const std::shared_ptr<const ModelInfo>& info = tiny().model().info();
  std::array sessions{Session(info, FilteringPress(Brittle())), Session(info, FilteringPress(Brittle()))};
  const auto step_with = [&](float second_value) {
    Step step(
        std::array<Step::Sequence, 2>{{{&sessions[0], 1, Phase::generated}, {&sessions[1], 1, Phase::generated}}});
    const at::Tensor keys = at::ones({2, info->kv_heads, info->head_dim}, device());
    const at::Tensor values = keys.clone();
    values[1].fill_(second_value);
    for (int64_t layer = 0; layer < std::ssize(info->layers); ++layer)
      step.attend(layer, {at::ones({2, info->query_heads, info->head_dim}, device()), keys, values});
    return step.finish_each().failures;
  };
  step_with(1);
  pretend_gpu::take_counts();
  const std::vector<std::exception_ptr> failures = step_with(100);
  CHECK(pretend_gpu::take_counts().launches.contains("evict_first_of_tail"));
  CHECK_FALSE(failures[0]);
  REQUIRE(failures[1]);
  CHECK_THROWS_WITH(std::rethrow_exception(failures[1]), ContainsSubstring("brittle") && ContainsSubstring("NaN"));
}

TEST_CASE("a seed gives the same answer on a GPU as on the CPU, whatever shares its batch") {
  const std::vector<GenerateOptions> settings{{.repetition_penalty = 1.5},
                                              {.temperature = 1.2, .seed = 1},
                                              {.temperature = 0.8, .top_p = 0.9, .repetition_penalty = 0.7, .seed = 2},
                                              {.temperature = 2, .top_p = 0.95, .top_k = 20, .seed = 3}};
  const auto run = [&](const Model& model) {
    std::vector<Generation> answers;
    std::vector<at::Tensor> watched;
    size_t submitted = 0;
    const auto next = [&]() -> std::optional<GenerationRequest> {
      if (submitted == settings.size()) return std::nullopt;
      GenerationRequest request{prefilled(model, {}, 5), random_tokens(2), settings[submitted++]};
      request.options.max_new_tokens = 8;
      request.options.ignore_stop_tokens = true;
      if (submitted % 2 == 0) request.on_token = [&](TokenId, const at::Tensor& all) { watched.push_back(all); };
      if (submitted == 3) request.forced = {7, 8, 9};
      return request;
    };
    generate_batch(model, 4, next, [&](int64_t, Generation answer) { answers.push_back(std::move(answer)); });
    return std::pair{std::move(answers), at::stack(watched)};
  };
  pretend_gpu::take_counts();
  const auto [answers, watched] = run(tiny().model());
  CHECK(pretend_gpu::take_counts().launches["choose_tokens"] == 7);
  const auto [expected, expected_watched] = run(model_on_cpu());
  CHECK(max_difference(watched, expected_watched) < 2e-3);
  for (size_t i = 0; i < settings.size(); ++i) {
    CHECK(answers[i].tokens == expected[i].tokens);
    CHECK(max_difference(answers[i].logprobs, expected[i].logprobs) < 2e-3);
  }
}
