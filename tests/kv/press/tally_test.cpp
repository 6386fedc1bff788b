#include <kvpress/session/contract.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Counts the tokens from each entry's own on. So the tally and the position add up to the tokens seen, unless a step
/// was missed or counted twice, or a tally has lost its entry.
struct AgePress : ScorerPress<AgePress> {
  static constexpr std::string_view name = "age";
  static inline int64_t tokens_seen = 0;
  static inline int64_t views_scored = 0;

  Needs needs() const override { return {.tally = true}; }

  at::Tensor update(const LayerView& view) const override {
    tokens_seen = view.next_position();
    return view.tally() + (view.query_positions() >= view.positions().unsqueeze(2)).sum(2);
  }

  at::Tensor score(const LayerView& view) const override {
    ++views_scored;
    CHECK((view.tally() + view.positions() == tokens_seen).all().item<bool>());
    return view.key_norms();
  }
};

struct FaultyTallyPress : ScorerPress<FaultyTallyPress> {
  static constexpr std::string_view name = "faulty_tally";
  std::string fault;

  static void options(auto& self, auto&& option) { option("fault", self.fault, "what it does wrong"); }
  Needs needs() const override { return {.entrywise = fault == "entrywise", .tally = fault != "unasked"}; }

  at::Tensor update(const LayerView& view) const override {
    if (fault == "no update") return Scorer::update(view);
    return fault == "shape" ? view.keys() : view.key_norms();
  }

  at::Tensor score(const LayerView& view) const override {
    return fault == "writes" ? view.tally().add_(1) : view.tally();
  }
};

Registry with_tallies() {
  Registry registry = builtin_presses();
  registry.add<AgePress>();
  registry.add<FaultyTallyPress>();
  return registry;
}

}  // namespace

TEST_CASE("a tally sees each token once and stays with its entry, under every wrapper") {
  const std::string every = "target_size=20, compression_interval=3";
  const std::string spec = GENERATE_COPY(
      as<std::string>(), "age(budget=30)", "adakv(age, budget=30)", "block(age, block_size=16, budget=30)",
      "chunk(age, chunk_length=25, budget=30)", "chunkkv(age, budget=30)", "entropy_gated_chunkkv(age, budget=30)",
      "critical_kv(age, budget=30)", "critical_adakv(age, budget=30)", "key_rerotation(adakv(age), budget=30)",
      "merging(age, budget=30)", "lukv(age, budget=30, path=" + asset("lukv.safetensors") + ")",
      "per_layer_compression(age, compression_ratios=[0.1, 0.5, 0.9])",
      "composed(adakv(age, budget=50), chunk(age, budget=30))", "dms(age, threshold=5, sliding_window_size=4)",
      "dms(age, threshold=5, sliding_window_size=4, decoding=true)", "filtering(age)", "uniform_filtering(age)",
      "decoding(age, " + every + ")", "decoding(adakv(age), " + every + ")", "cam(age, " + every + ")",
      "compression_ratio_decoding(age, compression_interval=3)",
      "prefill_decoding(adakv(age, budget=40), decoding(age, " + every + "))",
      "prefill_decoding(adakv(budget=40), decoding(age, " + every + "))");
  const int64_t chunk = GENERATE(0, 40);
  const int64_t protected_tokens = GENERATE(0, 3);
  CAPTURE(spec, chunk, protected_tokens);
  AgePress::views_scored = 0;
  const Model& model = tiny().model();
  continued(model, prefilled(model, with_tallies().make(spec), 90, {.protected_tokens = protected_tokens}, chunk), 7);
  CHECK(AgePress::views_scored > 0);
}

TEST_CASE("a tally follows its entries through forks, rounding and sliding windows") {
  const auto [family, type] = GENERATE(table<std::string, RowType>(
      {{"qwen3", RowType::int4}, {"mistral", RowType::float32}, {"gemma3_text", RowType::float32}}));
  CAPTURE(family);
  const AnyPress press = with_tallies().make(
      "prefill_decoding(adakv(age, budget=200), decoding(adakv(age), target_size=20, compression_interval=3))");
  const Model& model = tiny(family).model();
  const Session context = prefilled(model, press, 300, {.cache_type = type}, 100);
  AgePress::views_scored = 0;
  const Generation first = continued(model, context.fork(), 7);
  CHECK(continued(model, context.fork(), 7).session.kept() == first.session.kept());
  CHECK(AgePress::views_scored > 0);
}

TEST_CASE("a saved cache keeps its tallies") {
  const AnyPress press = make_press("decoding(adakv(h2o), target_size=30, compression_interval=3)");
  const Context context = tiny().compress(std::string(80, '~') + " The lamp is lit at dusk.", press);
  const TemporaryFolder folder;
  context.save(folder / "cache");
  const auto kept = [](const Context& own) { return tiny().answer(own, " When?", {{7}}).session.kept(); };
  CHECK(kept(tiny().load_context(folder / "cache")) == kept(context));
}

TEST_CASE("a tally that is used wrongly is named") {
  const Registry registry = with_tallies();
  const auto run = [&](const char* fault) {
    prefilled(tiny().model(), registry.make(fmt::format("faulty_tally(fault={:?}, budget=9)", fault)), 20);
  };
  CHECK_REFUSED(run("unasked"), "must ask for it in needs()");
  CHECK_REFUSED(run("no update"), "has no update()");
  CHECK_REFUSED(run("shape"), "must give a tally of [2, 20]");
  CHECK_REFUSED(run("entrywise"), "cannot be entrywise");
  CHECK_THAT(fmt::to_string(check_contract(registry, R"(faulty_tally(fault="writes"))")),
             Catch::Matchers::ContainsSubstring("changes its tally outside update()"));
}
