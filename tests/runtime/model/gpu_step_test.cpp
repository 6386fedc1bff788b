// What a GPU does for a whole batch at once, against the CPU, which does it sequence by sequence.
#include <kvpress/presses/filtering.hpp>
#include <kvpress/presses/knorm.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Model loaded_on(at::Device where, const std::string& family = "qwen3", bool cuda_graphs = true) {
  if (!device().is_cuda()) SKIP("it compares a GPU with the CPU");
  return Model::load(tiny_model(family), {.dtype = at::kFloat, .devices = {where}, .cuda_graphs = cuda_graphs});
}

/// Inherits knorm's name, but must not inherit its promise: its scores are positions.
struct NewestFirst : Press<NewestFirst, KnormPress> {
  at::Tensor score(const LayerView& view) const override { return view.positions().to(at::kFloat); }
};

/// Likewise of a press that can act on a batch: it evicts nothing.
template <class Base>
struct Idle : Press<Idle<Base>, Base> {
  explicit Idle(const Base& base) { static_cast<Base&>(*this) = base; }
  void after_attention(Layer& /*layer*/) const override {}
};

}  // namespace

TEST_CASE("graphs give the eager step's bits and the CPU's results, as batches change and caches move",
          "[gpu-routes]") {
  const auto [family, type] = GENERATE(table<std::string, std::optional<RowType>>(
      {{"qwen3", RowType::int8}, {"gemma3_text", std::nullopt}, {"phi3", RowType::float16}}));
  CAPTURE(family);
  const auto run = [&, family = family, type = type](at::Device where, bool cuda_graphs) {
    const Model model = loaded_on(where, family, cuda_graphs);
    Session empty(model.info());
    const at::Tensor with_smallest_table = logits_of_steps(model, {&empty, 1}, {1, 1, 1});

    // The first has so many parts that its table outgrows the memory of the graph above.
    std::vector<Session> sessions;
    Session& pieced = sessions.emplace_back(model.info(), AnyPress(), SessionOptions{type});
    model.prefill(pieced, random_tokens(5), {.protect = true});
    for (const int64_t tokens : {150, 10}) {
      model.prefill(pieced, random_tokens(tokens, tokens));
      pieced.seal();
    }
    for (const int64_t tokens : {1, 3, 20}) sessions.push_back(prefilled(model, {}, tokens, {type}));
    std::vector<int64_t> sizes{3, 3, 3, 4, 4, 2, 2, 2};
    sizes.resize(36, 1);  // A tail's slack lasts for 33 steps.
    at::Tensor logits = at::cat({with_smallest_table, logits_of_steps(model, sessions, sizes)});
    CHECK(sessions[0].warnings().empty());
    return logits;
  };
  const at::Tensor replayed = run(device(), true);
  CHECK(replayed.equal(run(device(), false)));
  CHECK(max_difference(replayed, run(at::kCPU, false)) < (type ? 0.05 : 2e-3));
}

TEST_CASE("decoding sees sealed parts as they are after every kind of edit", "[gpu-routes]") {
  const auto [family, spec, type] = GENERATE(table<std::string, std::string, std::optional<RowType>>(
      {{"mistral", "none", std::nullopt},  // The window drops their entries, and then themselves.
       {"qwen3", "none", RowType::int8},   // A rounded part grows.
       {"qwen3", "decoding(key_rerotation(knorm), target_size=50, compression_interval=9)", std::nullopt},
       {"qwen3", "decoding(streaming_llm, target_size=70, compression_interval=9)", RowType::int8}}));
  CAPTURE(family, spec);
  const auto run = [&, family = family, spec = spec, type = type](at::Device where) {
    const Model model = loaded_on(where, family);
    Session session(model.info(), make_press(spec), {type});
    model.prefill(session, random_tokens(7), {.protect = true});
    model.prefill(session, random_tokens(85, 1));
    const at::Tensor first = logits_of_steps(model, {&session, 1}, std::vector<int64_t>(66, 1));
    session.seal();
    return at::cat({first, logits_of_steps(model, {&session, 1}, {1, 1, 1})});
  };
  const at::Tensor got = run(device());
  CHECK(max_difference(got, run(at::kCPU)) < (type ? 0.05 : 2e-3));
}

TEST_CASE("presses that act on a batch together keep what each would keep alone", "[gpu-routes]") {
  const std::string kvzap = "kvzap(path=" + asset("kvzap-mlp") + ")";
  const AnyPress press =
      GENERATE_COPY(make_press("dms(" + kvzap + ", threshold=0, sliding_window_size=6, decoding=true)"),
                    make_press("dms(" + kvzap + ", threshold=0, sliding_window_size=0, decoding=true)"),
                    make_press("filtering(knorm)"), make_press("uniform_filtering(" + kvzap + ")"),
                    make_press("decoding(snapkv(window_size=3), target_size=8, compression_interval=4)"),
                    make_press("decoding(" + kvzap + ", target_size=8, compression_interval=4)"),
                    AnyPress(FilteringPress(NewestFirst())), AnyPress(Idle(FilteringPress(KnormPress()))));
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
  const auto [logits, kept] = run(loaded_on(device()));
  const auto [expected_logits, expected_kept] = run(loaded_on(at::kCPU));
  CHECK(kept == expected_kept);
  CHECK(max_difference(logits, expected_logits) < 0.05);
}

TEST_CASE("a seed gives the same answer on a GPU as on the CPU, whatever shares its batch", "[gpu-routes]") {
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
  const auto [answers, watched] = run(loaded_on(device()));
  const auto [expected, expected_watched] = run(loaded_on(at::kCPU));
  CHECK(max_difference(watched, expected_watched) < 2e-3);
  for (size_t i = 0; i < settings.size(); ++i) {
    CHECK(answers[i].tokens == expected[i].tokens);
    CHECK(max_difference(answers[i].logprobs, expected[i].logprobs) < 2e-3);
  }
}
