#include <kvpress/session/contract.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

struct GreedyPress : Press<GreedyPress, BudgetedPress> {
  static constexpr std::string_view name = "greedy";
  void compress(Layer& layer, Budget /*wanted*/) const override { layer.keep(layer.positions() % 2 == 0); }
};

struct StatefulPress : ScorerPress<StatefulPress> {
  static constexpr std::string_view name = "stateful";
  at::Tensor score(const LayerView& view) const override { return at::rand({view.heads(), view.entries()}); }
};

struct WindowedPress : ScorerPress<WindowedPress> {
  static constexpr std::string_view name = "windowed";
  at::Tensor score(const LayerView& view) const override {
    return view.keys().select(2, 0) + view.keys().select(1, 10).sum();
  }
};

}  // namespace

TEST_CASE("every built-in press keeps the contract") {
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16);
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec, type);
    CHECK_THAT(check_contract(builtin_presses(), spec, *tiny("qwen3", type).model().info()),
               Catch::Matchers::IsEmpty());
  }
}

TEST_CASE("the contract checker finds broken presses") {
  Registry registry;
  registry.add<GreedyPress>();
  registry.add<StatefulPress>();
  registry.add<WindowedPress>();
  const auto broken_rules = [&](const char* spec) {
    std::vector<std::string> rules = check_contract(registry, spec);
    for (std::string& rule : rules) rule.resize(rule.find(':'));
    return rules;
  };
  CHECK(broken_rules("greedy") == std::vector<std::string>{"ratio", "budget", "ratio 0"});
  CHECK(broken_rules("stateful") == std::vector<std::string>{"forks"});
  CHECK(broken_rules("windowed") == std::vector<std::string>{"short inputs"});
  CHECK_REFUSED(registry.add<GreedyPress>(), "already");
}

TEST_CASE("every pairing of a wrapper and a press works or is refused when built") {
  const Model& model = tiny().model();
  int working = 0;
  for (const char* const wrapper : {"adakv({})",
                                    "block({}, block_size=16)",
                                    "cam({}, target_size=16, compression_interval=3)",
                                    "chunk({}, chunk_length=25)",
                                    "chunkkv({})",
                                    "composed({}, knorm)",
                                    "composed(adakv(knorm, compression_ratio=0.2), {})",
                                    "compression_ratio_decoding({}, compression_interval=3)",
                                    "critical_adakv({})",
                                    "critical_kv({})",
                                    "decoding({}, target_size=16, compression_interval=3)",
                                    "dms({}, threshold=1e9, sliding_window_size=8)",
                                    "dms({}, threshold=1e9, sliding_window_size=2, decoding=true)",
                                    "filtering({}, target_compression_ratio=0.9)",
                                    "key_rerotation({})",
                                    "lukv({}, path={})",
                                    "merging({})",
                                    "per_layer_compression({}, compression_ratios=[0.1, 0.5, 0.9])",
                                    "prefill_decoding({}, decoding(tova, target_size=16, compression_interval=3))",
                                    "prefill_decoding(adakv, {})",
                                    "prefill_decoding(adakv, decoding({}, target_size=16, compression_interval=3))",
                                    "uniform_filtering({})"}) {
    for (const auto& entry : sample_specs()) {
      const std::string spec = fmt::format(fmt::runtime(wrapper), entry.second, asset("lukv.safetensors"));
      CAPTURE(spec);
      AnyPress press;
      try {
        press = active_press(spec, 0.6);
      } catch (const InputError&) {
        continue;
      }
      ++working;
      const Generation result = continued(model, prefilled(model, press, 90), 7);
      CHECK(result.tokens.size() == 7);
      // A filter may find every new token worth keeping; all others must evict.
      if (spec.find("filtering") == std::string::npos) CHECK(result.session.stats().compression_ratio() > 0);
    }
  }
  CHECK(working > 400);
}
