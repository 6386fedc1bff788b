#include <kvpress/presses/decoding.hpp>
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

struct ScribblingPress : ScorerPress<ScribblingPress> {
  static constexpr std::string_view name = "scribbling";
  std::string into;

  static void options(auto& self, auto&& option) { option("into", self.into, "what it writes into"); }
  Needs needs() const override { return {.queries = 1}; }
  at::Tensor score(const LayerView& view) const override {
    const std::map<std::string, at::Tensor> shown{
        {"keys", view.keys()}, {"values", view.values()}, {"queries", view.queries()}};
    shown.at(into).abs_();
    return view.key_norms();
  }
};

/// Takes any budget and names no target.
struct DeafPress : Press<DeafPress> {
  static constexpr std::string_view name = "deaf";
  void set_budget(Budget /*wanted*/) override {}
  void after_attention(Layer& layer) const override { layer.keep(layer.positions() != 50); }
};

/// Takes no budget, and takes for granted that it sees the first token.
struct CarelessPress : Press<CarelessPress> {
  static constexpr std::string_view name = "careless";
  void after_attention(Layer& layer) const override { layer.views().front().slice(0, layer.next_position(), 0); }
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
  registry.add<ScribblingPress>();
  registry.add<DeafPress>();
  registry.add<CarelessPress>();
  registry.add<DecodingPress>();
  const auto broken_rules = [&](const char* spec) {
    std::vector<std::string> rules = check_contract(registry, spec);
    for (std::string& rule : rules) rule.resize(rule.find(':'));
    return rules;
  };
  CHECK(broken_rules("greedy") == std::vector<std::string>{"ratio", "budget", "ratio 0"});
  CHECK(broken_rules("stateful") == std::vector<std::string>{"forks"});
  CHECK(broken_rules("windowed") == std::vector<std::string>{"short inputs"});
  CHECK(broken_rules("deaf") == std::vector<std::string>{"ratio", "budget"});
  CHECK(broken_rules("careless") == std::vector<std::string>{"protected tokens"});
  for (const char* const spec : {R"(scribbling(into="keys"))", R"(scribbling(into="values"))",
                                 R"(scribbling(into="queries"))", R"(decoding(scribbling(into="keys")))"}) {
    CHECK(broken_rules(spec) == std::vector<std::string>{"read only"});
  }
  CHECK_REFUSED(registry.add<GreedyPress>(), "already");
}
