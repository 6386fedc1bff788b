#include <kvpress/presses/decoding.hpp>
#include <kvpress/session/contract.hpp>
#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::shared_ptr<const ModelInfo> one_layer(Rope rope = Rope::standard(32, 1e4), int64_t window = 0) {
  ModelInfo info = contract_model();
  info.layers = {{std::move(rope), window, device()}};
  return std::make_shared<const ModelInfo>(info);
}

Activations random_activations(int64_t tokens) {
  const auto heads = [&](int64_t count) { return at::randn({tokens, count, 32}).to(device()); };
  return {heads(4), heads(2), heads(2)};
}

at::Tensor feed(Session& session, const Activations& activations, Phase phase) {
  Step step(session, activations.keys.size(0), phase);
  return step.finish(step.attend(0, activations));
}

/// A session beside a dense copy of everything it was ever fed.
struct Mirror {
  Session session;
  at::Tensor keys = at::zeros({0, 2, 32}, at::kDouble);
  at::Tensor values = keys;

  /// How far the session's attention is from dense attention under a true mask.
  double step(int64_t tokens, Phase phase) {
    const int64_t seen = session.tokens_seen();
    const at::Tensor gone = session.masked_key_indices(0).cpu();
    const Activations now = random_activations(tokens);
    keys = at::cat({keys, now.keys.cpu()});
    values = at::cat({values, now.values.cpu()});
    const at::Tensor distance = at::arange(seen, seen + tokens).unsqueeze(1) - at::arange(seen + tokens);
    const int64_t window = session.model()->layers[0].sliding_window;
    const at::Tensor bias = at::zeros({2, 1, seen + tokens})
                                .index_put_({gone[0], at::zeros_like(gone[0]), gone[1]}, at::tensor(-INFINITY)) +
                            at::where((distance < 0) | (distance >= (window > 0 ? window : 1 << 30)), -INFINITY, 0);
    const auto grouped = [](const at::Tensor& heads) { return heads.repeat_interleave(2, 0); };
    const at::Tensor scores =
        at::matmul(now.queries.to(at::kCPU, at::kDouble).transpose(0, 1), grouped(keys.permute({1, 2, 0})));
    const at::Tensor expected =
        at::matmul((scores / std::sqrt(32) + grouped(bias)).softmax(-1), grouped(values.transpose(0, 1)));
    return max_difference(feed(session, now, phase), expected.transpose(0, 1));
  }
};

/// Shows what it was given to the test.
struct SpyPress : ScorerPress<SpyPress> {
  static constexpr std::string_view name = "spy";
  std::function<void(const LayerView&)> look;

  Needs needs() const override { return {.queries = 100}; }
  at::Tensor score(const LayerView& view) const override {
    look(view);
    return view.positions();
  }
};

}  // namespace

TEST_CASE("random appends, evictions and forks agree with dense attention under a true mask") {
  const char* const spec =
      GENERATE("none", "adakv(knorm, budget=20)", "decoding(adakv(random), target_size=15, compression_interval=3)",
               "dms(knorm, threshold=-5.6, sliding_window_size=3, decoding=true)", "filtering(keydiff)",
               "prefill_decoding(adakv(tova, compression_ratio=0.7), filtering(knorm))");
  const int64_t window = GENERATE(0, 25);
  CAPTURE(spec, window);
  at::manual_seed(1);
  std::mt19937 random(window);
  std::vector<Mirror> mirrors;
  mirrors.push_back({Session(one_layer(Rope::standard(32, 1e4), window), make_press(spec))});
  double worst = mirrors[0].step(70, Phase::context);
  for (int round = 0; round < 150; ++round) {
    Mirror& mirror = mirrors[random() % mirrors.size()];
    const auto action = random() % 30;
    if (action == 0) {
      mirrors.push_back({mirror.session.fork(), mirror.keys, mirror.values});
    } else {
      const double error = action < 4 ? mirror.step(1 + static_cast<int64_t>(random() % 50), Phase::question)
                                      : mirror.step(1, Phase::generated);
      if (!(error <= worst)) worst = error;
    }
  }
  CHECK(worst < 2e-5);
}

TEST_CASE("a scorer sees the queries that attention used, each at its own position") {
  const Rope rope(Rope::standard(24, 1e4).frequencies(), 1.2);
  const at::Tensor unrotated = at::randn({9, 4, 32}).to(device());
  const at::Tensor positions = at::arange(20, 29, device());
  const at::Tensor rotated = rope.rotate(unrotated, positions.unsqueeze(1));
  SpyPress spy;
  int looks = 0;
  spy.look = [&](const LayerView& view) {
    ++looks;
    const auto token_major = [](const at::Tensor& queries) { return queries.flatten(0, 1).transpose(0, 1); };
    CHECK(view.query_positions().equal(positions.slice(0, 3)));  // A buffer of 5 tokens, and the step's own.
    CHECK(token_major(view.queries()).equal(rotated.slice(0, 3)));
    CHECK(max_difference(token_major(view.queries_before_rope()), unrotated.slice(0, 3)) < 1e-5);
    CHECK_REFUSED(view.hidden_states(), "needs()");
  };
  DecodingPress press(spy);
  std::tie(press.compression_interval, press.target_size, press.hidden_states_buffer_size) = std::tuple(3, 10, 5);
  Session session(one_layer(rope), press);
  feed(session, random_activations(20), Phase::context);
  for (const auto& [first, count] : {std::pair{0, 7}, {7, 1}, {8, 1}}) {
    Activations activations = random_activations(count);
    activations.queries = rotated.narrow(0, first, count);
    feed(session, activations, first == 0 ? Phase::question : Phase::generated);
  }
  CHECK(looks == 1);
}

TEST_CASE("re-rotated keys equal keys rotated afresh, round after round") {
  const Rope rope(Rope::standard(24, 1e4).frequencies(), 1.2);
  const at::Tensor unrotated = at::randn({90, 2, 32}).to(device());
  Session session(one_layer(rope), make_press("key_rerotation(random, budget=12)"));
  for (int64_t first = 0; first < 90; first += 30) {
    Activations activations = random_activations(30);
    activations.keys =
        rope.rotate(unrotated.narrow(0, first, 30), at::arange(first, first + 30, device()).unsqueeze(1));
    feed(session, activations, Phase::context);
  }
  const DenseLayer layer = session.dense(0);
  const at::Tensor survivors = unrotated.transpose(0, 1).take_along_dim(layer.positions.unsqueeze(2), 1);
  CHECK(max_difference(layer.keys, rope.rotate(survivors, at::arange(78, 90, device()))) < 1e-4);
}

TEST_CASE("a quantized cache is as close to exact attention as rounding to its levels allows") {
  const RowType type = GENERATE(RowType::int8, RowType::int4);
  const int64_t new_tokens = GENERATE(1, 40);
  at::manual_seed(2);
  const Activations context = random_activations(300);
  const Activations question = random_activations(new_tokens);
  const auto output = [&](RowType cache_type, const std::function<at::Tensor(const at::Tensor&)>& change) {
    Session session(one_layer(), {}, {.cache_type = cache_type});
    feed(session, {context.queries, change(context.keys), change(context.values)}, Phase::context);
    return feed(session, {question.queries, change(question.keys), change(question.values)}, Phase::question);
  };
  const auto unchanged = [](const at::Tensor& vectors) { return vectors; };
  const auto rounded = [&](const at::Tensor& vectors) {
    const auto [low, high] = vectors.aminmax(-1, /*keepdim=*/true);
    const at::Tensor step = (high - low) / (type == RowType::int8 ? 255 : 15);
    return low + ((vectors - low) / step).round() * step;
  };
  const at::Tensor exact = output(RowType::float32, unchanged);
  const auto error = [&](const at::Tensor& other) { return (other - exact).norm().item<double>(); };
  CHECK(error(output(type, unchanged)) < 1.25 * error(output(RowType::float32, rounded)));
}

TEST_CASE("misuse of the hook is refused") {
  Session session(one_layer(), make_press("adakv(knorm, budget=9)"));
  CHECK_REFUSED(Step(session, 0, Phase::context), "at least one token");
  Step step(session, 40, Phase::context);
  CHECK_REFUSED(session.fork(), "middle of a step");
  CHECK_REFUSED(step.finish(), "0 of 1 layers");
  CHECK_REFUSED(step.attend(1, random_activations(40)), "in order");
  CHECK_REFUSED(step.attend(0, random_activations(39)), "expected queries of [40, 4, 32]");
  const Activations activations = random_activations(40);
  activations.keys.select(1, 0).mul_(9);
  step.observe(0, activations);
  step.finish();
  CHECK(session.masked_key_indices(0).size(1) == int64_t{2} * (40 - 9));
  CHECK_REFUSED(session.dense(0), "differ in length");

  Session whole(one_layer(), make_press("kvzip(budget=9)"));
  feed(whole, activations, Phase::context);
  CHECK_REFUSED(Step(whole, 1, Phase::question), "finish_context");
}

TEST_CASE("results are ordinary tensors, and the cache records no gradients") {
  Session session(one_layer(), make_press("key_rerotation(knorm, budget=9)"));
  const Activations activations = random_activations(40);
  activations.keys.requires_grad_();
  CHECK_NOTHROW(feed(session, activations, Phase::context).mul_(2));
  CHECK_FALSE(session.dense(0).keys.requires_grad());
  Session other = prefilled(tiny().model(), {}, 3);
  CHECK_NOTHROW(tiny().model().forward(other, random_tokens(1), Phase::question).div_(2));
}
