#include <kvpress/ops/kernels.hpp>
#include <kvpress/presses/filtering.hpp>
#include <kvpress/session/contract.hpp>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"
#include "support/presses.hpp"

using namespace kvpress;
using namespace kvpress::test;
using pretend_gpu::Counts;
using pretend_gpu::take_counts;

namespace {

/// The check of a new graph is one more wait, in a step that depends on what ran before.
Model without_graphs() {
  return Model::load(tiny_model("qwen3"), {.dtype = at::kBFloat16, .devices = {device()}, .cuda_graphs = false});
}

Counts counts_of_a_step(const Model& model, Session& session) {
  take_counts();
  model.forward(session, random_tokens(1), Phase::generated);
  return take_counts();
}

/// A value above 99 scores NaN, and one above 999 is refused.
struct Brittle : ScorerPress<Brittle> {
  static constexpr std::string_view name = "brittle";
  Needs needs() const override { return {.entrywise = true}; }
  bool scores_any_sequence() const override { return true; }

  at::Tensor score(const LayerView& view) const override {
    if (view.values().max().item<float>() > 999) refuse("too large");
    return (99 - view.values().select(2, 0)).sqrt();
  }
};

}  // namespace

TEST_CASE("the four wrappers give the CPU's results through the emulated kernels") {
  const auto [spec, kernel] = GENERATE(table<std::string, std::string>(
      {{"adakv(snapkv(window_size=8), compression_ratio=0.5)", "copy_survivors"},
       {"decoding(snapkv(window_size=4), target_size=24, compression_interval=4)", "copy_survivors"},
       {"prefill_decoding(knorm(budget=50), decoding(adakv(keydiff), target_size=24, compression_interval=4))",
        "copy_survivors"},
       {sample_specs().at("dms"), "list_masked"}}));
  CAPTURE(spec);
  const Model on_cpu = Model::load(tiny_model("qwen3"), {at::kFloat});
  const Generation expected = continued(on_cpu, prefilled(on_cpu, make_press(spec), 120), 12);

  take_counts();
  const Generation got = continued(tiny().model(), prefilled(tiny().model(), make_press(spec), 120), 12);
  CHECK(take_counts().launches[kernel] >= 3);
  CHECK(got.session.stats().compression_ratio() > 0.2);
  CHECK(got.session.kept() == expected.session.kept());
  CHECK(got.tokens == expected.tokens);
  CHECK(max_difference(got.logprobs, expected.logprobs) < 5e-3);
}

TEST_CASE("fitting all heads at once gives what the CPU gives one by one") {
  const std::string spec = GENERATE("attention_matching(adakv(keydiff), compression_ratio=0.6)", "auto(shrink=12)");
  CAPTURE(spec);
  const ops::KernelScope twins(ops::Kernels::reference);
  const Model on_cpu = Model::load(tiny_model("qwen3"), {at::kFloat});
  const auto first_prediction = [](const Model& model, const std::string& press) {
    Session session = prefilled(model, make_press(press), 150);
    return model.forward(session, random_tokens(8, 5), Phase::question, Logits::all).cpu();
  };
  const at::Tensor expected = first_prediction(on_cpu, spec);
  const auto distance = [&](const at::Tensor& logits) { return (logits - expected).norm().item<double>(); };
  // A last bit may change a code or an entry, so the yardstick is what the press itself changes.
  CHECK(distance(first_prediction(tiny().model(), spec)) < 0.25 * distance(first_prediction(on_cpu, "none")));
}

TEST_CASE("no press waits for an upload, and a decoding step waits once") {
  const Model model = without_graphs();
  std::map<std::string, std::string> specs = sample_specs();
  specs["cur with a sketch"] = "cur(use_random_leverage=true)";
  specs["duo_attention on the fly"] = "duo_attention(on_the_fly_scoring=true)";
  for (const auto& [name, spec] : specs) {
    CAPTURE(spec);
    const AnyPress press = active_press(spec).bound_to(model.info());
    take_counts();
    Session session = continued(model, prefilled(model, press, 80), 1).session;
    CHECK_FALSE(take_counts().syncs.contains("blocking upload"));
    for (int step = 0; step < 4; ++step) {
      const Counts counts = counts_of_a_step(model, session);
      CHECK_FALSE(counts.syncs.contains("blocking upload"));
      const bool cam_compresses = name == "cam" && step == 2;
      CHECK((cam_compresses || counts.syncs == pretend_gpu::Tally{{"download", 1}}));
    }
  }
}

TEST_CASE("a quantized cache adds no wait to a step in which nothing is rounded or compressed") {
  const Model model = without_graphs();
  for (const char* const spec : {"none", "decoding(knorm, target_size=50, compression_interval=30)", "filtering(knorm)",
                                 "dms(knorm, threshold=-8, sliding_window_size=100, decoding=true)"}) {
    CAPTURE(spec);
    take_counts();
    Session session = continued(model, prefilled(model, make_press(spec), 200, {RowType::int4}), 1).session;
    CHECK_FALSE(take_counts().syncs.contains("blocking upload"));
    CHECK(session.stats().bytes < session.stats().uncompressed_bytes * 0.9);
    for (int step = 0; step < 4; ++step)
      CHECK(counts_of_a_step(model, session).syncs == pretend_gpu::Tally{{"download", 1}});
  }
}

TEST_CASE("cam's launches between compressions do not grow with the heads, even of unequal length") {
  const auto extra_launches = [](int64_t heads) {
    const TemporaryFolder folder;
    copy_model("qwen3", folder.path(), {{"num_attention_heads", 2 * heads}, {"num_key_value_heads", heads}});
    const Model model = Model::with_random_weights(folder.path(), {.devices = {device()}, .cuda_graphs = false});
    const auto launches = [&](const char* spec) {
      Session session = continued(model, prefilled(model, make_press(spec), 60), 2).session;
      return pretend_gpu::total(counts_of_a_step(model, session).launches);
    };
    return launches("prefill_decoding(adakv(knorm, budget=30), cam(knorm))") - launches("adakv(knorm, budget=30)");
  };
  CHECK(extra_launches(8) == extra_launches(2));
  CHECK(extra_launches(8) <= 36);  // 12 in each layer
}

TEST_CASE("scorers make no float32 copy of a layer's keys") {
  constexpr int64_t tokens = 12'000;
  constexpr int64_t all_keys_as_float32 = tokens * 8 * 64 * 4;
  ModelInfo model = contract_model();
  model.layers = {{Rope::standard(64, 1e4), 0, device()}};
  model.query_heads = model.kv_heads = 8;
  model.head_dim = 64;
  model.dtype = at::kBFloat16;
  look_at_layer(model, tokens, [&](const Layer& layer) {
    for (const char* const spec : {"knorm", "keydiff", "cur", "lagkv", "snapkv(window_size=4)", "tova",
                                   "non_causal_attn", "leverage_score(sketch_dimension=8)"}) {
      CAPTURE(spec);
      const AnyScorer scorer = make_press(spec);
      take_counts();
      scoring::score(layer, *scorer);
      CHECK(take_counts().largest_allocation < all_keys_as_float32);
    }
  });
}

TEST_CASE("sealing a quantized cache, and the presses that read a context again, make no float32 copy of a layer") {
  // Wide heads in a narrow model, so that nothing else is as large.
  const TemporaryFolder folder;
  constexpr int64_t heads = 4;
  constexpr int64_t dim = 256;
  copy_model(
      "qwen3", folder.path(),
      {{"num_hidden_layers", 1}, {"num_attention_heads", heads}, {"num_key_value_heads", heads}, {"head_dim", dim}});
  const Model model = Model::with_random_weights(folder.path(), {.dtype = at::kBFloat16, .devices = {device()}});
  const auto [spec, type] = GENERATE(table<std::string, RowType>(
      {{"none", RowType::int4},
       {"snapkv(window_size=4, compression_ratio=0.1)", RowType::int2},
       {"kvzip(compression_ratio=0.5)", RowType::bfloat16},
       {"attention_matching(knorm, compression_ratio=0.5, chunk_length=16)", RowType::bfloat16}}));
  CAPTURE(spec);
  constexpr int64_t tokens = 160;
  take_counts();
  prefilled(model, make_press(spec), tokens, {type});
  const Counts counts = take_counts();
  CHECK(counts.largest_float32_allocation < (tokens - 24) * heads * dim * 4);
  CHECK(counts.to_host_bytes < tokens * heads * dim / 8);  // Positions and masks, but no rows
}

TEST_CASE("presses that score with all queries keep no attention weights in memory") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  constexpr int64_t tokens = 600;
  for (const char* const spec : {"observed_attention", "kvcompose", "kvcompose(agg_task=\"mean\")"}) {
    CAPTURE(spec);
    take_counts();
    prefilled(model, active_press(spec), tokens);
    Counts counts = take_counts();
    CHECK(counts.launches["gather_weights"] == 3);
    CHECK(counts.largest_allocation < tokens * tokens * 4);
  }
}

TEST_CASE("every press gives the same bits again, although the device sums in any order") {
  const Model& model = tiny().model();
  const ops::KernelScope twins(ops::Kernels::reference);
  std::map<std::string, std::string> specs = sample_specs();
  specs["cam, with many values for each survivor"] = "cam(knorm, target_size=4, compression_interval=8)";
  for (const auto& entry : specs) {
    CAPTURE(entry.second);
    const auto run = [&] { return continued(model, prefilled(model, active_press(entry.second, 0.8), 120), 10); };
    take_counts();
    CHECK(run().logprobs == run().logprobs);
    // A changed last bit of a score seldom shows, so the op itself is forbidden.
    for (const auto& launched : take_counts().launches) CHECK(launched.first.find("index_add") == std::string::npos);
  }
}

TEST_CASE("a score that is NaN, or a scorer that throws, costs only its own sequence of a batch") {
  const auto [value, cause] = GENERATE(table<float, std::string>({{100.0F, "NaN"}, {1000.0F, "too large"}}));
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
  const std::vector<std::exception_ptr> failures = step_with(value);
  CHECK(take_counts().launches.contains("evict_first_of_tail"));
  CHECK_FALSE(failures[0]);
  REQUIRE(failures[1]);
  CHECK_THROWS_WITH(std::rethrow_exception(failures[1]),
                    Catch::Matchers::ContainsSubstring("brittle") && Catch::Matchers::ContainsSubstring(cause));
}
