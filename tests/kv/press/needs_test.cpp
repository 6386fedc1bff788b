#include <kvpress/presses/snapkv.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

struct CountingPress : Press<CountingPress> {
  static constexpr std::string_view name = "counting";
  Needs asked;
  std::function<void(const Activations&)> look;

  Needs needs() const override { return asked; }
  void after_attention(Layer& layer) const override { look(layer.activations()); }
};

/// Scores the first half of the context, and asks for no more than `asked`.
struct HalfPress : ScorerPress<HalfPress> {
  static constexpr std::string_view name = "half";
  AnyScorer press = SnapKVPress();
  Needs asked;

  static void options(auto& self, auto&& option) { option("press", self.press, "the scorer"); }
  Needs needs() const override { return asked; }
  at::Tensor score(const LayerView& view) const override {
    const int64_t half = view.entries() / 2;
    return at::constant_pad_nd(view.slice(0, half, half).score(*press), {0, view.entries() - half});
  }
};

int64_t rows(const at::Tensor& tensor) { return tensor.defined() ? tensor.size(0) : 0; }

}  // namespace

TEST_CASE("a press gets exactly the activations that it asks for") {
  const Model& model = tiny().model();
  const Session recorded =
      prefilled(model, {}, 50, {.record = Needs{.queries = Needs::all, .hidden_states = Needs::all}});
  const auto check = [&](const Needs& asked, int64_t queries, int64_t hidden_states) {
    CountingPress press;
    press.asked = asked;
    int looks = 0;
    press.look = [&](const Activations& given) {
      ++looks;
      CHECK(rows(given.queries) == queries);
      CHECK(rows(given.hidden_states) == hidden_states);
      CHECK(given.output_projection.defined() == asked.output_projection);
    };
    prefilled(model, press, 50);
    recorded.fork_with(press);
    CHECK(looks == 6);
  };
  check({}, 0, 0);
  check({.queries = 7, .output_projection = true}, 7, 0);
  check({.queries = Needs::all, .hidden_states = 4}, 50, 4);
  check({.hidden_states = 1, .entrywise = true}, 0, 50);
}

TEST_CASE("reading more activations than were asked for is an error") {
  const auto run = [](const Needs& asked) {
    HalfPress press;
    press.asked = asked;
    return prefilled(tiny().model(), press.with(Budget::count(50)), 300);
  };
  CHECK_REFUSED(run({}), "reads more queries than it asks for");
  CHECK_REFUSED(run({.queries = 64}), "reads more queries than it asks for");
  CHECK(run(Needs{.queries = 64}.for_slices()).stats().entries_per_head() == 50);
}

TEST_CASE("a prefill that records only a press's own needs gives what the press gives alone") {
  const Model& model = tiny().model();
  std::vector<std::string> specs;
  for (const auto& entry : sample_specs()) specs.push_back(entry.second);
  for (const std::string& scorer : {std::string("snapkv(window_size=4)"), std::string("tova"),
                                    std::string("critical_kv(tova)"), sample_specs().at("kvzap")}) {
    specs.push_back(fmt::format("chunk({}, chunk_length=40)", scorer));
    specs.push_back(fmt::format("merging(block({}, block_size=20))", scorer));
    specs.push_back(fmt::format("composed(knorm(budget=120), adakv({}))", scorer));
  }
  for (const std::string& spec : specs) {
    CAPTURE(spec);
    const AnyPress press = active_press(spec);
    Needs needs;
    needs.include(press->needs());
    Session shared = prefilled(model, {}, 150, {.record = needs}).fork_with(press);
    model.finish_context(shared, random_tokens(150));
    CHECK(shared.kept() == prefilled(model, press, 150).kept());
  }
}
