#include <kvpress/ops/rows.hpp>
#include <kvpress/presses/attention_matching.hpp>
#include <kvpress/session/contract.hpp>
#include <random>

#include "support/errors.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Hands its Runner to a test.
struct RunnerPress : Press<RunnerPress> {
  static constexpr std::string_view name = "runner";
  std::function<void(Runner&)> use;

  Schedule schedule() const override { return {.whole_context = true}; }
  Needs needs() const override { return {.queries = Needs::all}; }
  void after_context(Runner& runner) const override { use(runner); }
};

struct OldestPress : ScorerPress<OldestPress> {
  static constexpr std::string_view name = "oldest";
  at::Tensor score(const LayerView& view) const override { return -view.positions().to(at::kFloat); }
};

/// One layer without positions, in which all tokens of a kind have one key. So one entry of each kind, with the log of
/// their number as its bias and the mean of their values, gives exactly what all of them give.
class KindsModel {
 public:
  static constexpr int64_t kinds = 12;
  static constexpr int64_t dim = 64;

  Session read(const AnyPress& press, const std::vector<TokenId>& context) const {
    ModelInfo info = contract_model();
    info.layers = {{Rope::standard(dim, 1e4), 0, device()}};
    info.head_dim = dim;
    info.dtype = at::kFloat;
    Session session(std::make_shared<const ModelInfo>(info), press);
    at::manual_seed(1);
    feed(session, context, Phase::context);
    session.finish_context(context, [&](Step& step, const Pass& pass) { attend(step, pass.tokens); });
    return session;
  }

  /// With queries that no fit has seen.
  at::Tensor answer(Session session) const {
    at::manual_seed(2);
    std::vector<at::Tensor> outputs;
    for (TokenId kind = 0; kind < kinds; ++kind) {
      Session own = session.fork();
      outputs.push_back(feed(own, {kind}, Phase::question));
    }
    return at::cat(outputs);
  }

 private:
  at::Tensor feed(Session& session, const std::vector<TokenId>& tokens, Phase phase) const {
    Step step(session, std::ssize(tokens), phase);
    return step.finish(attend(step, tokens));
  }

  at::Tensor attend(Step& step, std::span<const TokenId> tokens) const {
    const at::Tensor kind = at::tensor(std::vector<int64_t>(tokens.begin(), tokens.end()));
    const auto noise = [&](int64_t heads) { return at::randn({kind.size(0), heads, dim}); };
    return step.attend(0, {(2 * noise(4)).to(device()), keys_.index_select(0, kind).to(device()),
                           (values_.index_select(0, kind) + noise(2)).to(device())});
  }

  at::Tensor keys_ = at::randn({kinds, 2, dim});
  at::Tensor values_ = at::randn({kinds, 2, dim});
};

}  // namespace

TEST_CASE("attention_matching finds the one entry that stands for all of its kind") {
  const uint64_t seed = GENERATE(range(0, 4));
  at::manual_seed(seed);
  std::mt19937_64 random(seed);
  const KindsModel model;
  std::vector<TokenId> context = span_of(0, KindsModel::kinds);
  while (context.size() < 100) context.push_back(static_cast<TokenId>(random() % (1 + random() % KindsModel::kinds)));
  const at::Tensor whole = model.answer(model.read({}, context));
  const auto error = [&](const AnyPress& press) {
    const at::Tensor got = model.answer(model.read(press.with(Budget::count(KindsModel::kinds)), context));
    return ((got - whole).norm() / whole.norm()).item<double>();
  };
  CHECK(error(OldestPress()) > 0.7);
  // The ridge holds each entry a little towards what it was.
  CHECK(error(AttentionMatchingPress(OldestPress())) < 0.2);
}

TEST_CASE("attention_matching keeps exactly the entries that its press keeps") {
  const std::string inner = GENERATE("kvzip", "kvcompose", "knorm", "adakv(snapkv)", "pyramidkv", "compactor");
  const std::string family = GENERATE("qwen3", "mistral", "gemma3_text");
  CAPTURE(inner, family);
  const Model& model = tiny(family).model();
  const auto kept = [&](const std::string& spec) {
    return prefilled(model, make_press(spec, Budget::ratio(0.8)), 180, {.protected_tokens = 7}).kept();
  };
  CHECK(kept(fmt::format("attention_matching({}, chunk_length=70)", inner)) == kept(inner));
}

TEST_CASE("attention_matching holds no more than a probe's entries and its new values beside the context") {
  const Model& model = tiny().model();
  const AnyPress press = make_press("attention_matching(knorm, chunk_length=100)", Budget::ratio(0.5));
  constexpr double new_values = 0.25;
  CHECK(prefilled(model, press, 900).stats().peak_bytes <=
        prefilled(model, {}, 900).stats().peak_bytes * (1.3 + new_values));
}

TEST_CASE("probes in one batch ask what each asks alone, and leave nothing behind") {
  const Model& model = tiny().model();
  const std::vector<std::vector<TokenId>> probes{random_tokens(9, 1), random_tokens(1, 2), random_tokens(23, 3)};
  constexpr int64_t context = 50;
  // By layer, for each probe: [heads, group, tokens, ...]
  std::map<int64_t, std::vector<at::Tensor>> queries;
  std::map<int64_t, std::vector<at::Tensor>> own_mass;
  const auto remember = [&](const Layer& layer) {
    const Activations& step = layer.activations();
    const at::Tensor own = step.queries.cpu().transpose(0, 1).unflatten(0, {layer.heads(), -1}) * layer.scale();
    const at::Tensor logits = at::einsum("hgqd,khd->hgqk", {own, step.keys.cpu()});
    queries[layer.index()].push_back(own);
    own_mass[layer.index()].push_back(logits.exp().tril().sum(3).log());
  };
  int visits = 0;
  RunnerPress press;
  press.use = [&](Runner& runner) {
    for (const std::vector<TokenId>& probe : probes) runner.probe(probe, remember);
    runner.probe_each(probes, [&](const Layer& layer, const ProbeQueries& asked) {
      CHECK(layer.length(0) == context);
      CHECK(max_difference(asked.queries, at::cat(queries[layer.index()], 2).flatten(1, 2)) < 1e-4);
      CHECK(max_difference(asked.elsewhere, at::cat(own_mass[layer.index()], 2).flatten(1)) < 1e-4);
      ++visits;
    });
  };
  const Generation after = continued(model, prefilled(model, press, context), 5);
  CHECK(visits == 3);
  CHECK(max_difference(after.logprobs, continued(model, prefilled(model, {}, context), 5).logprobs) < 1e-4);
}

TEST_CASE("every token is reread right after those before it, wherever passages, chunks and spans are cut") {
  const uint64_t seed = GENERATE(range(0, 12));
  std::mt19937_64 random(seed);
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random() % (most - least));
  };
  const std::vector<TokenId> text = random_tokens(between(5, 400), seed);
  std::vector<std::vector<TokenId>> probes;
  RunnerPress press;
  press.use = [&](Runner& runner) {
    for (const TokenRange chunk : runner.range().split(between(16, 200))) {
      const std::vector<TokenId> own = fitting::text_to_reread(runner, chunk);
      std::ranges::move(fitting::rereading_probes(runner.prompt(), own, between(8, 120)), back_inserter(probes));
    }
  };
  Session session(tiny().model().info(), press);
  tiny().model().prefill(session, text, {.chunk = seed % 2 == 0 ? 0 : between(16, 100)});
  constexpr size_t run_tokens = 5;
  for (size_t first = 0; first + run_tokens <= text.size(); ++first) {
    CAPTURE(seed, first);
    const auto has_run = [&](const std::vector<TokenId>& probe) {
      return !std::ranges::search(probe, std::span(text).subspan(first, run_tokens)).empty();
    };
    REQUIRE(std::ranges::any_of(probes, has_run));
  }
}

TEST_CASE("the probes of a chunk see the rounded entries that are near it, and not those far back") {
  std::vector<bool> sees_all;
  RunnerPress press;
  press.use = [&](Runner& runner) {
    const auto last_queries = [&](TokenRange shown) {
      at::Tensor last;
      runner.probe_each(std::array{random_tokens(9)}, shown,
                        [&](const Layer& /*layer*/, const ProbeQueries& asked) { last = asked.queries; });
      return last;
    };
    sees_all.push_back(last_queries(runner.range()).equal(last_queries({0, runner.range().end})));
    make_press("auto(shrink=4)")->after_context(runner);
  };
  prefilled(tiny().model(), press, 1000, {}, 200);
  CHECK(sees_all == std::vector{true, true, true, true, false});
}

TEST_CASE("a probe sees the context and itself, is counted against the limit, and leaves only its warnings") {
  const Model& model = tiny(GENERATE("qwen3", "gemma3_text")).model();
  const int64_t length = GENERATE(3, 200);  // Within a tail's slack, and beyond it
  RunnerPress press;
  const auto after_context = [&](const SessionOptions& options) {
    Session session(model.info(), press, options);
    model.forward(session, random_tokens(50), Phase::context);
    model.finish_context(session, random_tokens(50), {});
    return session;
  };
  press.use = [](Runner& /*runner*/) {};
  const Session plain = after_context({});
  press.use = [&](Runner& runner) {
    runner.probe(random_tokens(length, 1), [&](const Layer& layer) {
      CHECK(layer.positions().cpu().equal(at::arange(50 + length).repeat(layer.heads())));
      layer.warn("seen");
    });
    CHECK(runner.layers().front().length(0) == 50);
  };
  const Session probed = after_context({});
  CHECK(std::ranges::count(probed.warnings(), "seen") == 1);
  CHECK(probed.bytes() == plain.bytes());
  CHECK(continued(model, probed.fork(), 3).logprobs == continued(model, plain.fork(), 3).logprobs);
  if (length > 3) CHECK_THROWS_AS(after_context({.cache_limit = plain.stats().peak_bytes}), OverCacheLimit);
}

TEST_CASE("a rehearsal says what would stay, and evicts nothing") {
  RunnerPress press;
  press.use = [](Runner& runner) {
    const std::vector<at::Tensor> masks = runner.rehearse([&] {
      for (Layer& layer : runner.layers()) layer.keep(layer.positions() % 2 == 0);
      Layer& last = runner.layers().back();
      last.keep(last.positions() % 3 == 0);
    });
    CHECK(masks.front().cpu().equal((at::arange(30) % 2 == 0).repeat(2)));
    CHECK(masks.back().cpu().equal((at::arange(30) % 6 == 0).repeat(2)));
  };
  CHECK(prefilled(tiny().model(), press, 30).stats().compression_ratio() == 0);
}

TEST_CASE("any press can try a replacement and adopt it, and one that does not fit is refused") {
  const auto newest_half = [](Runner& runner) {
    std::vector<Replacement> all;
    for (const Layer& layer : runner.layers()) {
      const LayerView half = layer.views().front().slice(20, 40, 0);
      const auto rows = [&](const at::Tensor& vectors) {
        return ops::encode_rows(vectors.flatten(0, 1).contiguous(), layer.format());
      };
      const at::Tensor ids = entry_ids(at::ones({layer.heads(), 20}, at::kBool), 0, 20);
      all.push_back({{ids, rows(half.keys()), rows(half.values())}});
    }
    return all;
  };
  RunnerPress press;
  press.use = [&](Runner& runner) {
    const auto known = runner.continue_each(std::vector<std::vector<TokenId>>{{5, 6}}, 3, std::nullopt);
    const std::vector<Replacement> good = newest_half(runner);
    const at::Tensor logits = runner.logits_with(good, known).at(0);
    CHECK(logits.sizes() == known.at(0).logits.sizes());
    CHECK_FALSE(logits.allclose(known.at(0).logits));

    const auto adopt_with = [&](const std::function<void(Replacement&)>& spoil) {
      std::vector<Replacement> bad = good;
      spoil(bad.front());
      runner.adopt(bad);
    };
    CHECK_REFUSED(runner.adopt(std::span(good).subspan(1)), "replacements for");
    CHECK_REFUSED(adopt_with([](Replacement& own) { own.exact.ids = own.exact.ids + 1; }), "the layer's entries");
    CHECK_REFUSED(adopt_with([](Replacement& own) { own.exact.ids = own.exact.ids.flip(0); }), "rising");
    CHECK_REFUSED(adopt_with([](Replacement& own) { own.exact.keys = own.exact.keys.slice(0, 1); }), "for each id");
    CHECK_REFUSED(adopt_with([](Replacement& own) { own.exact.columns["age"] = at::zeros({1}); }), "column age");
    CHECK_REFUSED(adopt_with([](Replacement& own) { own.rounded.emplace_back(); }), "quantized formats");
    runner.adopt(good);
  };
  CHECK(prefilled(tiny().model(), press, 40).kept().at(0).at(0) == span_of(20, 40));
}
