// Which kernels a model's passes of many tokens take, and what they cost a GPU besides their arithmetic.
#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using pretend_gpu::Counts;
using pretend_gpu::take_counts;

namespace {

/// Of one pass, with `tokens` for each of some forks.
Counts counts_of_questions(const Model& model, const Session& context, int64_t tokens, int64_t forks = 1) {
  const std::vector<TokenId> question = random_tokens(tokens, 1);
  std::vector<Session> sessions;
  while (std::ssize(sessions) < forks) sessions.push_back(context.fork());
  std::vector<Model::Feed> batch;
  for (Session& session : sessions) batch.push_back({&session, question, Phase::question});
  take_counts();
  model.forward(batch);
  return take_counts();
}

struct ProbingPress : Press<ProbingPress> {
  static constexpr std::string_view name = "probing";
  int64_t probes = 1;
  std::shared_ptr<Counts> counts = std::make_shared<Counts>();

  Schedule schedule() const override { return {.whole_context = true}; }
  void after_context(Runner& runner) const override {
    take_counts();
    runner.probe_each(std::vector(probes, random_tokens(20)), [](const Layer&, const ProbeQueries&) {});
    *counts = take_counts();
  }
};

}  // namespace

TEST_CASE("probes and questions on one context take two flash calls a layer, however many they and its parts are") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();  // Of its 3 layers, a probe's last does not attend.
  for (const int64_t count : {1, 12}) {
    ProbingPress press;
    press.probes = count;
    prefilled(model, press, 100);
    CHECK((press.counts->flash_calls == 4 && press.counts->scalar_attention_pairs == 0));
    for (const int64_t chunk : {0, 70})
      CHECK(counts_of_questions(model, prefilled(model, make_press("auto(shrink=8)"), 280, {}, chunk), 16, count)
                .flash_calls == 6);
  }
}

TEST_CASE("no pass of 16 tokens goes to the scalar kernel, whatever the parts' biases and formats") {
  const auto [type, head_dim] =
      GENERATE(table<at::ScalarType, int64_t>({{at::kBFloat16, 128}, {at::kHalf, 20}, {at::kBFloat16, 256}}));
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"head_dim", head_dim}, {"num_hidden_layers", 1}, {"layer_types", nullptr}});
  const Model model = Model::with_random_weights(folder.path(), {type, {device()}});
  for (const auto& [spec, options] : std::vector<std::pair<std::string, SessionOptions>>{
           {"none", {RowType::float32}},
           {"none", {RowType::float16}},
           {"none", {.cache_type = RowType::int3, .value_type = RowType::int2}},
           {"adakv(knorm, compression_ratio=0.3)", {RowType::int8}},
           {"attention_matching(knorm, compression_ratio=0.3)", {}},
           {"attention_matching(knorm, budget=40)", {}},
           {"auto(shrink=6)", {}}}) {
    CAPTURE(type, head_dim, spec, options.cache_type);
    const Session context = prefilled(model, make_press(spec), 140, options, 70);
    CHECK(counts_of_questions(model, context, 16).scalar_attention_pairs == 0);
  }
}

TEST_CASE("the pairs of the scalar kernel are counted") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  const int64_t of_a_head = 15 * 50 + 15 * 16 / 2;
  CHECK(counts_of_questions(model, prefilled(model, {}, 50), 15).scalar_attention_pairs ==
        3 * model.info()->query_heads * of_a_head);
}

TEST_CASE("a 16-bit model scores on tensor cores") {
  const char* const spec = GENERATE("kvzip", "h2o", "observed_attention", "snapkv", "tova");
  CAPTURE(spec);
  const auto scalar_pairs = [&](at::ScalarType type, std::optional<RowType> cache, int64_t chunk) {
    const Model& model = tiny("qwen3", type).model();
    take_counts();
    prefilled(model, active_press(spec), 160, {cache}, chunk);
    return take_counts().scalar_attention_pairs;
  };
  CHECK(scalar_pairs(at::kBFloat16, std::nullopt, 0) == 0);
  CHECK(scalar_pairs(at::kHalf, RowType::int4, 80) == 0);
  CHECK(scalar_pairs(at::kBFloat16, RowType::float32, 0) == 0);
  CHECK(scalar_pairs(at::kFloat, std::nullopt, 0) > 0);
}

TEST_CASE("a question of 16 tokens on an int4 cache costs at most twice the launches of one of 15") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  const Session context = prefilled(model, {}, GENERATE(200, 1500), {RowType::int4}, 300);
  const auto launches = [&](int64_t tokens) {
    return pretend_gpu::total(counts_of_questions(model, context, tokens).launches);
  };
  CHECK(launches(16) <= 2 * launches(15));
}

TEST_CASE("a chunk under auto(shrink=8) costs a layer few launches, and the host waits for no single layer") {
  const auto of_a_later_chunk = [](int64_t layers) {
    const TemporaryFolder folder;
    copy_model("qwen3", folder.path(), {{"head_dim", 128}, {"num_hidden_layers", layers}, {"layer_types", nullptr}});
    const Model model = Model::with_random_weights(folder.path(), {at::kBFloat16, {device()}});
    const auto counts = [&](int64_t tokens) {
      take_counts();
      prefilled(model, make_press("auto(shrink=8)"), tokens, {}, 140);
      return take_counts();
    };
    counts(140);  // The first use of a model checks its kernels.
    const Counts one = counts(140);
    const Counts two = counts(280);
    return std::pair(pretend_gpu::total(two.launches) - pretend_gpu::total(one.launches),
                     pretend_gpu::total(two.syncs) - pretend_gpu::total(one.syncs));
  };
  // The weights decide into how many batches the heads of all layers fall, and a batch costs as much as a layer.
  constexpr int64_t more_layers = 24;
  const auto [few_launches, few_syncs] = of_a_later_chunk(1);
  const auto [launches, syncs] = of_a_later_chunk(1 + more_layers);
  CHECK(launches > few_launches);
  CHECK((launches - few_launches) / more_layers <= 260);
  CHECK(syncs == few_syncs);
}
