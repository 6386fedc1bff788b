// What a decoding step costs a GPU besides its arithmetic.
#include <deque>
#include <kvpress/ops/kernels.hpp>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using pretend_gpu::Counts;
using pretend_gpu::total;

namespace {

/// A tiny family's shape with this many layers.
Model with_layers(const std::string& family, int64_t layers, bool cuda_graphs = true) {
  const TemporaryFolder folder;
  copy_model(family, folder.path(), {{"num_hidden_layers", layers}, {"layer_types", nullptr}});
  return Model::with_random_weights(folder.path(),
                                    {.dtype = at::kBFloat16, .devices = {device()}, .cuda_graphs = cuda_graphs});
}

/// Of one step of an engine that has been decoding `batch` forks of `context` for a while.
Counts counts_of_decoding(const Model& model, const Session& context, int64_t batch, GenerateOptions options = {}) {
  options.ignore_stop_tokens = true;
  Engine engine(model, {.batch_size = batch, .prefill_tokens_per_step = 0});
  for (int64_t i = 0; i < batch; ++i) engine.submit({context.fork(), random_tokens(1, i), options});
  for (int step = 0; step < 3; ++step) engine.step();  // The questions, a graph's recording, and its check
  pretend_gpu::take_counts();
  const std::vector<Event> events = engine.step();
  Counts counts = pretend_gpu::take_counts();
  REQUIRE(std::ssize(events) == batch);
  for (const Event& event : events) REQUIRE(std::holds_alternative<Event::Token>(event.what));
  return counts;
}

}  // namespace

TEST_CASE("a decoding step makes at most 12 launches a layer, 8 allocations and one small read, at any batch size") {
  const auto [family, cuda_graphs] =
      GENERATE(table<std::string, bool>({{"qwen3", true}, {"qwen2", false}, {"gemma3_text", true}}));
  CAPTURE(family);
  const GenerateOptions sampling{.temperature = 0.6, .top_p = 0.95, .top_k = 20, .repetition_penalty = 1.1};
  const auto launches = [&, cuda_graphs = cuda_graphs](const Model& model, int64_t batch, const GenerateOptions& how) {
    const Counts counts = counts_of_decoding(model, prefilled(model, {}, 20), batch, how);
    CHECK(counts.allocations <= 8);
    CHECK(counts.syncs == pretend_gpu::Tally{{"download", 1}});
    CHECK(counts.to_host_bytes <= 1024 * batch);
    CHECK(counts.launches.at("choose_tokens") == 1);
    CHECK(counts.replays == (cuda_graphs ? 1 : 0));
    return total(counts.launches);
  };
  const Model one_layer = with_layers(family, 1, cuda_graphs);
  const int64_t with_one = launches(one_layer, 1, sampling);
  const int64_t each_layer = launches(with_layers(family, 2, cuda_graphs), 1, sampling) - with_one;
  CHECK(each_layer <= 12);
  CHECK(with_one - each_layer <= 6);  // The embedding, the head and sampling
  CHECK(launches(one_layer, family == "qwen3" ? 32 : 3, {}) == with_one);
}

TEST_CASE("a quantized cache, with biases too, adds no launch and no allocation to a decoding step") {
  const Model model = with_layers("qwen3", 1);
  const Counts exact = counts_of_decoding(model, prefilled(model, {}, 100), 2);
  for (const auto& [spec, options] : std::vector<std::pair<std::string, SessionOptions>>{
           {"none", {RowType::int8}},
           {"none", {RowType::int4}},
           {"none", {.cache_type = RowType::int3, .value_type = RowType::int2}},
           {"attention_matching(knorm, compression_ratio=0.3)", {RowType::int4}}}) {
    CAPTURE(spec, options.cache_type);
    const Session context = prefilled(model, make_press(spec), 100, options);
    REQUIRE(context.stats().bytes < context.stats().uncompressed_bytes * 0.9);
    const Counts counts = counts_of_decoding(model, context, 2);
    CHECK(counts.launches == exact.launches);
    CHECK(counts.allocations == exact.allocations);
    CHECK(counts.syncs == exact.syncs);
  }
}

TEST_CASE("a decoding step uploads no more for 30 sealed parts than for one") {
  const Model model = with_layers("qwen3", 1);
  const auto uploaded = [&](int64_t parts) {
    const Session context = [&] {
      const ops::KernelScope twins(ops::Kernels::reference);  // Emulated, so many fits take half a minute.
      return prefilled(model, make_press("auto(shrink=4)"), 64 * parts, {}, 64);
    }();
    REQUIRE(std::ssize(context.choices()) == parts);  // Fitted parts are never joined.
    return counts_of_decoding(model, context, 2).to_device_bytes;
  };
  const int64_t for_one = uploaded(1);
  CHECK(for_one > 0);
  CHECK(uploaded(30) <= for_one);
}

TEST_CASE("a window that slides over a sealed part does not upload it anew in each step") {
  const Model& model = tiny("mistral", at::kBFloat16).model();  // Its window has 96 positions.
  const Counts within = counts_of_decoding(model, prefilled(model, {}, 50), 2);
  const Counts sliding = counts_of_decoding(model, prefilled(model, {}, 120), 2);
  CHECK((sliding.to_device_bytes == within.to_device_bytes && sliding.allocations == within.allocations));
}

TEST_CASE("tails that grow and entries that are quantized cost a few launches in 64 steps, and no wait") {
  constexpr int64_t steps = 64;
  const Model model = with_layers("qwen3", 1);
  const auto upkeep = [&](std::optional<RowType> type) {
    Session session = prefilled(model, {}, 30, {type});
    const int64_t plain_step = total(counts_of_decoding(model, session, 1).launches) - 1;  // Without sampling
    logits_of_steps(model, {&session, 1}, std::vector<int64_t>(steps, 1));  // The first run makes a calibration.
    pretend_gpu::take_counts();
    logits_of_steps(model, {&session, 1}, std::vector<int64_t>(steps, 1));
    Counts counts = pretend_gpu::take_counts();
    CHECK(counts.launches["encode_rows"] == (type ? 2 : 0));
    CHECK(counts.syncs == pretend_gpu::Tally{{"download", steps}});
    return total(counts.launches) - steps * plain_step;
  };
  const int64_t of_exact = upkeep(std::nullopt);
  CHECK(of_exact <= 2);
  CHECK(upkeep(RowType::int4) - of_exact <= 4);  // At batch 32, that is 2 more for each layer and step.
}

TEST_CASE("decoding presses add launches for each layer, and not for each sequence") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  const std::string kvzap = "kvzap(path=" + asset("kvzap-mlp") + ")";
  for (const std::string& spec : std::vector<std::string>{
           "dms(knorm, threshold=-8, sliding_window_size=8, decoding=true)",
           "dms(" + kvzap + ", threshold=0, sliding_window_size=8, decoding=true)", "filtering(knorm)",
           "uniform_filtering(" + kvzap + ")", "decoding(adakv(snapkv(window_size=2)))", "decoding(" + kvzap + ")",
           "prefill_decoding(knorm(budget=16), decoding(knorm))"}) {
    CAPTURE(spec);
    const Session context = prefilled(model, make_press(spec), 20, {.protected_tokens = 2});
    const Counts of_two = counts_of_decoding(model, context, 2);
    const Counts of_four = counts_of_decoding(model, context, 4);
    CHECK(of_four.launches == of_two.launches);
    CHECK(of_four.syncs == pretend_gpu::Tally{{"download", 1}});
    CHECK(of_four.replays == 1);
  }
}

TEST_CASE("a model of the user's own gets three launches a layer from the hook, at any batch size") {
  const std::shared_ptr<const ModelInfo>& model = tiny().model().info();
  const ModelInfo& info = *model;
  for (const int64_t batch : {1, 5}) {
    std::deque<Session> sessions;
    std::vector<Step::Sequence> sequences;
    for (int64_t i = 0; i < batch; ++i) sequences.push_back({&sessions.emplace_back(model), 1, Phase::generated});
    const at::Tensor queries = at::ones({batch, info.query_heads, info.head_dim}, device());
    const at::Tensor keys = at::ones({batch, info.kv_heads, info.head_dim}, device());
    const at::Tensor values = at::full_like(keys, 3);
    Step step(sequences);
    pretend_gpu::take_counts();
    at::Tensor output;
    for (size_t layer = 0; layer < info.layers.size(); ++layer)
      output = step.attend(static_cast<int64_t>(layer), {queries, keys, values}, BeforeRope());
    CHECK(total(pretend_gpu::take_counts().launches) == 3 * std::ssize(info.layers));
    CHECK(step.finish(output).eq(3).all().item<bool>());
  }
}

TEST_CASE("select and compact is 8 launches, and 16 if heads share a budget") {
  const std::vector<ops::Segment> heads{{0, 3000}, {3000, 2000}};
  const std::vector<ops::Quota> quotas(2, {.best = 100});
  const std::array planes{at::arange(5000, at::TensorOptions(device()).dtype(at::kInt))};
  const at::Tensor scores = at::randn({5000}).to(device());
  for (const int64_t shared : {0, 500}) {
    pretend_gpu::take_counts();
    ops::select_and_compact(planes, {scores, heads, quotas, shared, planes[0]}, 0);
    CHECK(total(pretend_gpu::take_counts().launches) <= (shared > 0 ? 16 : 8));
  }
}
