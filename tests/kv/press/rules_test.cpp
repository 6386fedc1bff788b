#include <future>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

struct ConstantPress : ScorerPress<ConstantPress> {
  static constexpr std::string_view name = "constant";
  float value = 256;

  Pins pins(const Extent& /*extent*/) const override { return {.sinks = 4, .recent = 6}; }
  at::Tensor score(const LayerView& view) const override {
    return at::full({view.heads(), view.entries()}, view.layer_index() == 1 ? value : 256, at::kBFloat16);
  }
};

void check_all_heads(const Session& session, const std::vector<int32_t>& expected) {
  for (const auto& layer : session.kept()) {
    for (const auto& head : layer) CHECK(head == expected);
  }
}

const std::vector<std::string> methods{"snapkv", "streaming_llm", "tova",
                                       "knorm",  "lagkv",         "chunkkv",
                                       "adakv",  "pyramidkv",     "chunk(knorm, chunk_length=30)"};

}  // namespace

TEST_CASE("budgets are met exactly") {
  const Model& model = tiny().model();
  for (const std::string& spec : methods) {
    CAPTURE(spec);
    const auto kept = [&](Budget budget, int64_t tokens) {
      return prefilled(model, make_press(spec, budget), tokens).stats().entries_per_head();
    };
    for (const int64_t tokens : {255, 256, 257, 322})
      CHECK(kept(Budget::count(256), tokens) == std::min<int64_t>(tokens, 256));
    CHECK(kept(Budget::ratio(0.9), 10) == 1);
    CHECK(kept(Budget::ratio(0.9), 100) == 10);
    CHECK(kept(Budget::ratio(0.5), 42) == 21);
  }
  const Session twice =
      prefilled(model, make_press("composed(knorm(compression_ratio=0.5), tova(compression_ratio=0.5))"), 100);
  CHECK(twice.stats().compression_ratio() == 0.75);
}

TEST_CASE("every eviction frees its memory") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    Session context = prefilled(model, active_press(spec, 0.75), 1500);
    for (const CacheStats& stats : {context.stats(), continued(model, context.fork(), 40).session.stats()}) {
      const int64_t entry_bytes = 2 * model.info()->head_dim * 2;
      CHECK(stats.bytes <= entry_bytes * (1.15 * stats.entries + 64 * stats.heads));
      CHECK(stats.bytes >= entry_bytes * stats.entries / (name == "auto" ? 4 : 1));  // It also rounds to 4 bits.
    }
  }
}

TEST_CASE("pins stay when all scores tie, and the budget wins over them") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  check_all_heads(prefilled(model, ConstantPress().with(Budget::count(20)), 300),
                  joined(span_of(0, 4), span_of(284, 300)));
  check_all_heads(prefilled(model, ConstantPress().with(Budget::count(5)), 300), joined(span_of(0, 4), {299}));
  check_all_heads(prefilled(model, ConstantPress().with(Budget::count(3)), 300), span_of(0, 3));
}

TEST_CASE("a protected prefix stays on top of the budget, under every press") {
  const Model& model = tiny().model();
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const Generation result =
        continued(model, prefilled(model, active_press(spec, 0.8), 130, {.protected_tokens = 30}), 10);
    for (const auto& layer : result.session.kept()) {
      for (const auto& head : layer) CHECK((head.size() >= 30 && head[29] == 29));
    }
  }
  for (const std::string& spec : methods) {
    CHECK(prefilled(model, make_press(spec, Budget::count(17)), 130, {.protected_tokens = 30})
              .stats()
              .entries_per_head() == 47);
  }
}

TEST_CASE("protected_tokens is a protected span, under every press") {
  const Model& model = tiny().model();
  const std::vector<TokenId> tokens = random_tokens(130);
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const AnyPress press = active_press(spec, 0.6);
    Session in_one_step(model.info(), press, {.protected_tokens = 30});
    model.prefill(in_one_step, tokens);
    Session by_span(model.info(), press);
    model.prefill(by_span, std::span(tokens).first(30), {.protect = true});
    model.prefill(by_span, std::span(tokens).subspan(30));
    CHECK(in_one_step.kept() == by_span.kept());
    CHECK(continued(model, in_one_step.fork(), 10).session.kept() ==
          continued(model, by_span.fork(), 10).session.kept());
  }
}

TEST_CASE("protected_tokens may end with the context, in the question or in the answer") {
  const Model& model = tiny().model();
  const int32_t count = GENERATE(20, 23, 30);
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec, count);
    const Session context = prefilled(model, active_press(spec, 0.8), 20, {.protected_tokens = count});
    for (const auto& layer : continued(model, context.fork(), 20).session.kept()) {
      for (const auto& head : layer) CHECK(std::ranges::includes(head, span_of(0, count)));
    }
  }
}

TEST_CASE("a NaN score names the press and the layer, and spoils only its own session") {
  const Model& model = tiny().model();
  ConstantPress faulty;
  faulty.value = NAN;
  Session session(model.info(), faulty.with(Budget::count(20)));
  CHECK_REFUSED(model.prefill(session, random_tokens(50)), "constant gave a NaN score in layer 1");
  CHECK_REFUSED(session.stats(), "failed");
  CHECK(continued(model, prefilled(model, {}, 50), 3).tokens.size() == 3);
}

TEST_CASE("a repeated token gives finite scores under every press") {
  const Model& model = tiny().model();
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    Session session(model.info(), active_press(spec));
    CHECK_NOTHROW(model.prefill(session, std::vector<TokenId>(300, 77)));
    if (name == "lagkv") CHECK(session.kept()[0][0][3] == 3);
  }
}

TEST_CASE("streaming_llm keeps its sinks through many rounds") {
  const Model& model = tiny().model();
  const AnyPress press = make_press("decoding(streaming_llm, compression_interval=5, target_size=12)");
  check_all_heads(continued(model, prefilled(model, press, 30), 50).session, joined(span_of(0, 4), span_of(76, 84)));
}

TEST_CASE("filtering never touches an older entry") {
  const Model& model = tiny().model();
  Session session = prefilled(model, make_press(GENERATE("filtering(knorm)", "uniform_filtering(keydiff)")), 40);
  model.forward(session, random_tokens(1), Phase::question);
  check_all_heads(session, span_of(0, 41));
  for (const TokenId token : random_tokens(40, 2)) {
    const std::vector<int32_t> before = session.kept()[2][1];
    model.forward(session, {&token, 1}, Phase::generated);
    const std::vector<int32_t> after = session.kept()[2][1];
    CHECK((after == before || after == joined(before, {static_cast<int32_t>(session.tokens_seen() - 1)})));
  }
  CHECK(session.stats().compression_ratio() > 0);
}

TEST_CASE("a decoding press holds memory flat over 5,000 tokens") {
  std::array<int64_t, 5> most{};
  const std::vector<TokenId> tokens = random_tokens(5000);
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"max_position_embeddings", 8192}});
  const Model longer = Model::load(folder.path(), {.devices = {device()}});
  Session session =
      prefilled(longer, make_press("decoding(adakv(snapkv), target_size=256, compression_interval=100)"), 256);
  for (size_t i = 0; i < tokens.size(); ++i) {
    longer.forward(session, {&tokens[i], 1}, Phase::generated, Logits::none);
    most[i / 1000] = std::max(most[i / 1000], session.stats().bytes + session.stats().press_state_bytes);
  }
  CHECK(std::ranges::max(most) <= 1.02 * most[0]);
  CHECK(session.stats().entries_per_head() == 256);
}

TEST_CASE("one press in two threads gives each what it gets alone, in any order") {
  const Model& model = tiny().model();
  for (const char* const name : {"dms", "decoding", "cam", "random", "kvzip", "filtering"}) {
    CAPTURE(name);
    const AnyPress press = active_press(sample_specs().at(name));
    const auto run = [&](int64_t tokens) { return continued(model, prefilled(model, press, tokens), 20); };
    const std::array alone{run(200), run(12)};
    std::array together{std::async(std::launch::async, run, 200), std::async(std::launch::async, run, 12)};
    for (size_t i = 0; i < 2; ++i) {
      const Generation result = together[i].get();
      CHECK(result.tokens == alone[i].tokens);
      CHECK(result.session.kept() == alone[i].session.kept());
    }
  }
}

TEST_CASE("a safeguard above 0 keeps an entry in every head, however small the budget") {
  for (const char* const spec : {"adakv(knorm, alpha_safeguard=0.01)", "critical_adakv(knorm, alpha_safeguard=0.01)"}) {
    for (const auto& layer : prefilled(tiny().model(), make_press(spec, Budget::count(1)), 60).kept()) {
      CAPTURE(spec, layer);
      CHECK(std::ranges::none_of(layer, [](const auto& head) { return head.empty(); }));
    }
  }
}
