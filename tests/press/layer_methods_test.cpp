#include <kvpress/presses/knorm.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

struct ScriptedPress : Press<ScriptedPress> {
  static constexpr std::string_view name = "scripted";
  std::function<void(Layer&)> script;

  Needs needs() const override { return {.queries = Needs::all}; }
  void after_attention(Layer& layer) const override { script(layer); }
};

DenseLayer after_script(const std::function<void(Layer&)>& script) {
  ScriptedPress press;
  press.script = script;
  return prefilled(tiny().model(), press, 12).dense(0);
}

}  // namespace

TEST_CASE("Layer's released methods give what the functions of scoring.hpp do") {
  const AnyScorer knorm = KnormPress();
  after_script([&](Layer& layer) {
    const at::Tensor scores = layer.score(*knorm);
    CHECK(scores.equal(scoring::score(layer, *knorm)));
    CHECK(layer.pack([](const LayerView& view) { return -view.key_norms(); }).equal(scores));
    CHECK(at::stack(layer.unpack(scores)).equal(layer.score_entering(*knorm)));
    CHECK(layer.mean_by_position(scores).equal(scoring::mean_by_position(layer, scores)));
    CHECK(layer.pins(*knorm, 0, 5).recent == 0);
    const ops::Quota quota = layer.quota(0, {.sinks = 2}, 5);
    CHECK((quota.first == 2 && quota.best == 3));
    CHECK(layer.mask({scores, {quota, quota}}).sum().item<int64_t>() == 10);
    layer.store_scores(*knorm);
    CHECK(layer.rank_of_newest(*knorm).equal(scoring::rank_of_newest(layer, *knorm)));
    CHECK(layer.with_earlier(layer.activations().queries, {}).activations().queries.size(0) == 24);
    layer.keep({scores, {quota, quota}});
    CHECK(layer.basis(0) == 12);
    layer.rebase({});
    CHECK(layer.basis(0) == 5);
  });
}

TEST_CASE("Layer's released methods edit as the functions of editing.hpp do") {
  const at::Tensor scores = at::arange(12, at::kFloat).remainder(3).expand({2, 12}).to(device());
  const at::Tensor values = at::ones({8, 64}, device());
  const at::Tensor channels = (at::arange(64) < 9).to(device());
  const DenseLayer by_methods = after_script([&](Layer& layer) {
    layer.evict_below(scores, 0.5, 12, "scripted");
    layer.set_values(1, values);
    layer.mask_key_channels(0, channels);
    layer.renumber();
  });
  const DenseLayer by_functions = after_script([&](Layer& layer) {
    editing::evict_below(layer, scores, 0.5, 12, "scripted");
    editing::set_values(layer, 1, values);
    editing::mask_key_channels(layer, 0, channels);
    editing::renumber(layer);
  });
  CHECK(by_methods.values[1].equal(values));
  CHECK(by_methods.keys.equal(by_functions.keys));
}
