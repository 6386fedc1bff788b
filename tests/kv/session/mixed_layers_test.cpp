// A model whose layers differ in their heads.
#include <kvpress/core/safetensors.hpp>
#include <kvpress/session/contract.hpp>

#include "session/byte_plan.hpp"
#include "support/mixed_model.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Their asset files have one shape for all layers.
const std::set<std::string> need_like_layers{
    "duo_attention", "expected_attention_stats", "lukv", "proactive", "qfilter", "triattention"};

/// Writes assets that fit `model` for the presses whose files have tensors for each layer, and returns their specs.
std::map<std::string, std::string> specs_with_own_assets(const ModelInfo& model, const std::filesystem::path& folder) {
  at::manual_seed(3);
  Safetensors network;
  Safetensors gates;
  Safetensors adapter;
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const HeadShape own = model.shape_of(layer);
    const auto add = [&](Safetensors& file, std::string_view name, at::IntArrayRef sizes, std::string_view root = "") {
      file.tensors[fmt::format("{}layers.{}.{}", root, layer, name)] = at::randn(sizes);
    };
    add(network, "weight", {own.kv_heads, 96});
    add(network, "bias", {own.kv_heads});
    add(gates, "q_proj.weight", {own.query_heads * 8, 96});
    add(gates, "q_proj.bias", {own.query_heads * 8});
    add(gates, "k_proj.weight", {own.kv_heads * 8, 96});
    add(gates, "q_norm.weight", {8});
    add(gates, "k_norm.weight", {8});
    add(gates, "k_base", {own.kv_heads, 1, 2, 8});
    add(gates, "b", {own.kv_heads, 1, own.group_size()});
    add(adapter, "self_attn.o_proj.lora_A.weight", {2, own.query_heads * own.head_dim}, "base_model.model.model.");
    add(adapter, "self_attn.o_proj.lora_B.weight", {96, 2}, "base_model.model.model.");
  }
  write_safetensors(folder / "network", network);
  write_safetensors(folder / "gates", gates);
  write_safetensors(folder / "adapter_model.safetensors", adapter);
  write_safetensors(folder / "restore_embeddings.safetensors", {{{"restore_embeddings", at::randn({4, 96})}}});
  write_bytes(folder / "adapter_config.json", R"({"lora_alpha": 2})");
  const std::string kvzap = fmt::format("kvzap(path={:?})", (folder / "network").string());
  return {{"kvzap", kvzap},
          {"dms", fmt::format("dms({}, threshold=0, sliding_window_size=4, decoding=true)", kvzap)},
          {"fastkvzip", fmt::format("fastkvzip(path={:?})", (folder / "gates").string())},
          {"restorekv", fmt::format("restorekv(path={:?})", folder.string())}};
}

/// Every press that can take `model`, and the settings in which one works across layers in another way.
std::vector<std::string> specs_for(const ModelInfo& model, const std::filesystem::path& folder) {
  std::map<std::string, std::string> by_name = specs_with_own_assets(model, folder);
  by_name.insert(sample_specs().begin(), sample_specs().end());
  std::vector<std::string> specs{"duo_attention(on_the_fly_scoring=true)", "kvcompose(structured=false)", "proactive"};
  for (const auto& [name, spec] : by_name) {
    if (!need_like_layers.contains(name)) specs.push_back(spec);
  }
  return specs;
}

Session reloaded(const Session& session, const std::shared_ptr<const ModelInfo>& model) {
  const TemporaryFolder folder;
  session.save(folder / "cache");
  return Session::load(folder / "cache", model, [](const std::string& spec) { return make_press(spec); });
}

}  // namespace

TEST_CASE("layers attend with their own heads, scale and window") {
  const int64_t window = GENERATE(0, 9);
  const MixedModel model(window);
  Session session(model.info);
  const at::Tensor got = at::cat({model.feed(session, 20, Phase::context), model.feed(session, 1, Phase::generated)});
  std::vector<at::Tensor> expected;
  for (int64_t layer = 0; layer < 3; ++layer) {
    const auto heads = [&](at::Tensor Activations::* kind) {
      const at::Tensor all = at::cat({model.activations(layer, 0, 20).*kind, model.activations(layer, 20, 1).*kind});
      return all.to(at::kCPU, at::kDouble).transpose(0, 1).repeat_interleave((layer == 1 ? 3 : 4) / all.size(1), 0);
    };
    const at::Tensor distance = at::arange(21).unsqueeze(1) - at::arange(21);
    const at::Tensor hidden = (distance < 0) | (distance >= (layer != 1 && window > 0 ? window : 21));
    const at::Tensor logits =
        heads(&Activations::queries).bmm(heads(&Activations::keys).mT()) * (layer == 1 ? 0.2 : 1 / std::sqrt(32));
    expected.push_back(
        logits.masked_fill(hidden, -INFINITY).softmax(2).bmm(heads(&Activations::values)).transpose(0, 1).flatten(1));
  }
  CHECK(max_difference(got, at::cat(expected, 1)) < 2e-5);
  CHECK(session.stats().heads == 5);
  CHECK(session.stats().uncompressed_bytes == int64_t{21} * 2 * 4 * (2 * 32 + 64 + 2 * 32));
  CHECK(session.dense(1).keys.sizes().vec() == std::vector<int64_t>{1, 21, 64});
}

TEST_CASE("every press keeps its contract on layers that differ") {
  const MixedModel model;
  const TemporaryFolder folder;
  const std::vector<std::string> specs = specs_for(*model.info, folder.path());
  REQUIRE(specs.size() > 40);
  for (const std::string& spec : specs) {
    CAPTURE(spec);
    CHECK_THAT(check_contract(builtin_presses(), spec, *model.info), Catch::Matchers::IsEmpty());
  }
}

TEST_CASE("under every press, a cache of layers that differ is saved and goes on as it would have") {
  const auto [window, type] = GENERATE(table<int64_t, RowType>({{0, RowType::int4}, {24, RowType::float32}}));
  const MixedModel model(window);
  const TemporaryFolder folder;
  for (const std::string& spec : specs_for(*model.info, folder.path())) {
    CAPTURE(spec, window);
    Session session(model.info, active_press(spec), {type});
    model.prefill(session, 160);
    Session loaded = reloaded(session, model.info);
    CHECK(loaded.kept() == session.kept());
    CHECK(model.answer(loaded, 5).equal(model.answer(session, 5)));
  }
}

TEST_CASE("a press whose assets cannot fit layers that differ is refused by name") {
  for (const std::string& name : need_like_layers)
    CHECK_REFUSED(Session(MixedModel().info, make_press(sample_specs().at(name))), name + ": its assets have the same");
}

TEST_CASE("a saved cache goes by the layers' shapes, wherever they are stated") {
  const MixedModel model;
  Session session(model.info);
  model.prefill(session, 10);
  ModelInfo restated = *model.info;
  for (const int64_t layer : {0, 2}) restated.layers[layer].head_dim = 32;
  restated.head_dim = 0;
  CHECK(reloaded(session, std::make_shared<const ModelInfo>(restated)).kept() == session.kept());
  restated.layers[1].query_heads = 2;
  CHECK_REFUSED(reloaded(session, std::make_shared<const ModelInfo>(restated)), "another model");
  restated.layers[1].kv_heads = 3;
  CHECK_REFUSED(Session(std::make_shared<const ModelInfo>(restated)), "layer 1 has 64, 2 and 3");
}

TEST_CASE("auto counts each layer's own bytes") {
  const MixedModel model;
  Session session(model.info, make_press("auto(shrink=12)"));
  model.prefill(session, 300);
  const Choice choice = session.choices().at(0);
  CHECK(choice.uncompressed_bytes == session.stats().uncompressed_bytes);
  CHECK(choice.bytes == session.stats().bytes);
  CHECK((choice.shrink() >= 12 && choice.shrink() < 12.1));
}

TEST_CASE("the plan of bytes holds for layers that differ, and a limit is met by it") {
  const MixedModel model;
  const RowType type = GENERATE(RowType::float32, RowType::int4);
  const kvpress::detail::Workload work{
      .context_tokens = 600, .longest_span = 600, .question_tokens = 5, .new_tokens = 8};
  const auto peak_of = [&](Session& session, int64_t chunk) {
    model.prefill(session, 600, chunk);
    model.answer(session, 8);
    return session.stats().peak_bytes;
  };
  for (const char* const spec : {"none", "snapkv(budget=90)", "kvzip(compression_ratio=0.6)"}) {
    CAPTURE(spec, type);
    Session session(model.info, make_press(spec), {type});
    const int64_t expected = kvpress::detail::expected_peak(session, work).bytes();
    CHECK(peak_of(session, 0) <= expected);
  }
  const int64_t limit = type == RowType::int4 ? 400'000 : 600'000;
  Session limited(model.info, make_press("knorm"), {.cache_type = type, .cache_limit = limit});
  CHECK(peak_of(limited, kvpress::detail::fit_to_limits(limited, work)) > limit / 4);
  CHECK(limited.stats().compression_ratio() > 0);
}
