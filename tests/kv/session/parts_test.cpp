#include <kvpress/core/safetensors.hpp>
#include <kvpress/ops/rows.hpp>
#include <random>

#include "session/held_rows.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr int64_t parts_dim = 32;

/// Gives each context token that it sees a logit bias of sin(position), and then lets another press act.
struct BiasingPress : Press<BiasingPress> {
  static constexpr std::string_view name = "biasing";
  AnyPress inner;

  static void options(auto& self, auto&& option) { option("inner", self.inner, "the press that evicts"); }
  Schedule schedule() const override { return inner->schedule(); }
  void after_attention(Layer& layer) const override { inner->after_attention(layer); }

  void observe(Layer& layer) const override {
    inner->observe(layer);
    if (layer.phase() != Phase::context) return;
    const at::Tensor positions = layer.positions();
    const at::Tensor bias =
        layer.column(name) + positions.sin() * (positions >= layer.next_position() - layer.tokens());
    layer.set_column(name, bias);
    editing::set_logit_bias(layer, bias);
  }
};

/// A session beside all that it was ever fed, and what must be true of it.
struct Twin {
  Session session;
  at::Tensor keys = at::zeros({0, 2, parts_dim}, at::kDouble);
  at::Tensor values = keys;
  std::vector<float> biases;
  std::vector<int32_t> protected_tokens;
  int64_t span_start = 0;
  at::Tensor is_rounded = at::zeros({0, 2, 1}, at::kBool);

  Twin fork() const { return {session.fork(), keys, values, biases, protected_tokens, span_start, is_rounded}; }
};

class RandomHistory {
 public:
  RandomHistory(uint64_t seed, const std::string& spec, int64_t window, RowType type)
      : random_(seed), window_(window), type_(type), leaves_sealed_spans_(spec.find("ratio=") != std::string::npos) {
    at::manual_seed(seed);
    press_ = make_press(spec);
    is_biased_ = press_ && seed % 2 == 0;
    if (is_biased_) {
      BiasingPress biasing;
      biasing.inner = press_;
      press_ = biasing;
    }
    ModelInfo info = contract_model();
    info.layers = {{Rope::standard(parts_dim, 1e4), window, device()}};
    leading_ = up_to(2) == 0 ? up_to(12) : 0;
    twins_.push_back({Session(std::make_shared<const ModelInfo>(info), press_, {type, leading_})});
  }

  int64_t rounded_entries() const { return rounded_entries_; }

  void act() {
    const auto chosen = static_cast<size_t>(up_to(std::ssize(twins_) - 1));
    std::vector<KeptTokens> before;
    for (const Twin& twin : twins_) before.push_back(twin.session.kept());
    act_on(twins_[chosen]);
    for (size_t i = 0; i < before.size(); ++i) {
      if (i != chosen) REQUIRE(twins_[i].session.kept() == before[i]);
    }
    if (twins_.size() > 4) twins_.erase(twins_.begin() + up_to(4));
  }

 private:
  int64_t up_to(int64_t most) { return static_cast<int64_t>(random_() % (most + 1)); }

  void act_on(Twin& twin) {
    const int64_t action = up_to(11);
    CAPTURE(action, twin.session.tokens_seen());
    if (action <= 2) return feed(twin, 1 + up_to(type_ == RowType::float32 ? 40 : 120), Phase::context);
    if (action == 3) return feed(twin, 1 + up_to(type_ == RowType::float32 ? 6 : 60), Phase::question);
    if (action == 4) return feed(twin, 1, Phase::generated);
    if (action == 5) return twin.session.finish_context({}, {});
    if (action == 6) return twins_.push_back(twin.fork());
    if (action == 7) return reload(twin);
    if (action == 8) return abandon_step(twin);
    if (action == 9) return feed_protected(twin);
    if (action == 10 && up_to(4) == 0) {
      twin.session.protect_all();
      const std::vector<std::vector<int32_t>> heads = twin.session.kept()[0];
      twin.protected_tokens.clear();
      std::ranges::set_intersection(heads[0], heads[1], back_inserter(twin.protected_tokens));
    } else {
      twin.session.seal();
    }
    twin.span_start = twin.session.tokens_seen();
  }

  void feed_protected(Twin& twin) {
    const int64_t first_part = 1 + up_to(10);
    const int64_t second_part = 1 + up_to(10);
    twin.session.protect_next(first_part + second_part);
    feed(twin, first_part, Phase::context, /*is_protected=*/true);
    feed(twin, second_part, Phase::question, /*is_protected=*/true);
    twin.span_start = twin.session.tokens_seen();
  }

  void reload(Twin& twin) {
    const KeptTokens kept = twin.session.kept();
    twin.session.save(folder_ / "cache");
    twin.session = Session::load(folder_ / "cache", twin.session.model(), [&](const std::string&) { return press_; });
    REQUIRE(twin.session.kept() == kept);
  }

  /// As a caller does who gives up halfway. The session that was forked must not notice.
  void abandon_step(const Twin& twin) {
    Session doomed = twin.session.fork();
    Step(doomed, 9, up_to(1) == 0 ? Phase::context : Phase::question).attend(0, activations(9));
    CHECK_REFUSED(doomed.stats(), "failed");
  }

  static Activations activations(int64_t tokens) {
    const auto heads = [&](int64_t count) { return at::randn({tokens, count, parts_dim}).to(device()); };
    return {heads(4), heads(2), heads(2)};
  }

  void feed(Twin& twin, int64_t tokens, Phase phase, bool is_protected = false) {
    const int64_t seen = twin.session.tokens_seen();
    const std::vector<std::vector<int32_t>> before = twin.session.kept()[0];
    const Activations now = activations(tokens);
    twin.keys = at::cat({twin.keys, now.keys.cpu()});
    twin.values = at::cat({twin.values, now.values.cpu()});
    twin.biases.resize(seen + tokens);

    Step step(twin.session, tokens, phase);
    const at::Tensor attended = step.finish(step.attend(0, now));
    REQUIRE(max_difference(attended, dense_attention(twin, now.queries.cpu(), before)) < 1e-4);

    for (int64_t token = seen; token < seen + tokens; ++token) {
      if (is_protected || token < leading_) twin.protected_tokens.push_back(static_cast<int32_t>(token));
      if (is_biased_ && !is_protected && token >= leading_ && phase == Phase::context)
        twin.biases[token] = std::sin(static_cast<float>(token));
    }
    check_survivors(twin, before, seen);
    if (type_ != RowType::float32 && !is_protected) follow_rounding(twin);
  }

  /// A row may change once, by the little that rounding explains, and only if it is neither first, new nor protected.
  void follow_rounding(Twin& twin) {
    const HeldRows held = held_rows(twin.session);
    const at::Tensor was_rounded =
        at::constant_pad_nd(twin.is_rounded, {0, 0, 0, 0, 0, held.keys.size(0) - twin.is_rounded.size(0)});
    const at::Tensor is_new = held.is_rounded & ~was_rounded;
    REQUIRE(!(was_rounded & held.is_there & ~held.is_rounded).any().item<bool>());
    REQUIRE(!(is_new.slice(0, 0, 4).any() | is_new.slice(0, -8).any()).item<bool>());
    if (!twin.protected_tokens.empty())
      REQUIRE(!is_new.index_select(0, at::tensor(twin.protected_tokens)).any().item<bool>());
    for (const auto& [known, now] : {std::pair{&twin.keys, held.keys}, {&twin.values, held.values}}) {
      const at::Tensor change = (now - *known).norm(2, 2, true) / std::sqrt(parts_dim) * held.is_there;
      REQUIRE((change <= at::where(is_new, type_ == RowType::int8 ? 0.03 : 0.5, 1e-9)).all().item<bool>());
      *known = at::where(held.is_there, now, *known);
    }
    twin.is_rounded = held.is_rounded;
    rounded_entries_ += is_new.sum().item<int64_t>();
  }

  /// In float64, over every token that was fed, with -inf for those that `kept` lacks.
  at::Tensor dense_attention(const Twin& twin, const at::Tensor& queries,
                             const std::vector<std::vector<int32_t>>& kept) const {
    const int64_t all = twin.keys.size(0);
    const int64_t seen = all - queries.size(0);
    const at::Tensor is_there = at::zeros({2, 1, all}, at::kBool);
    is_there.slice(2, seen).fill_(true);
    for (int64_t head = 0; head < 2; ++head)
      is_there[head][0].index_fill_(0, at::tensor(kept[head]).to(at::kLong), true);
    const at::Tensor distance = at::arange(seen, all).unsqueeze(1) - at::arange(all);
    const at::Tensor sees = is_there & (distance >= 0) & (distance < (window_ > 0 ? window_ : all));
    const auto grouped = [](const at::Tensor& heads) { return heads.repeat_interleave(2, 0); };
    const at::Tensor logits =
        at::matmul(queries.to(at::kDouble).transpose(0, 1), grouped(twin.keys.permute({1, 2, 0})));
    const at::Tensor masked =
        (logits / std::sqrt(parts_dim) + at::tensor(twin.biases)).masked_fill(~grouped(sees), -INFINITY);
    return at::matmul(masked.softmax(-1), grouped(twin.values.transpose(0, 1))).transpose(0, 1);
  }

  void check_survivors(const Twin& twin, const std::vector<std::vector<int32_t>>& before, int64_t seen) const {
    const int64_t next = twin.session.tokens_seen();
    const int64_t first_visible = twin.session.model()->layers[0].first_visible(next);
    const auto between = [](std::vector<int32_t> tokens, int64_t first, int64_t end) {
      std::erase_if(tokens, [&](int32_t token) { return token < first || token >= end; });
      return tokens;
    };
    for (size_t head = 0; head < before.size(); ++head) {
      const std::vector<int32_t> after = twin.session.kept()[0][head];
      REQUIRE(std::ranges::adjacent_find(after, std::greater_equal()) == after.end());
      REQUIRE(std::ranges::includes(before[head], between(after, 0, seen)));
      REQUIRE(std::ranges::includes(after, between(twin.protected_tokens, first_visible, next)));
      if (!press_) REQUIRE(std::ssize(after) == next - first_visible);
      if (leaves_sealed_spans_)
        REQUIRE(between(after, first_visible, twin.span_start) ==
                between(before[head], first_visible, twin.span_start));
    }
  }

  std::mt19937_64 random_;
  int64_t window_;
  RowType type_;
  bool leaves_sealed_spans_;
  bool is_biased_ = false;
  int64_t leading_ = 0;
  int64_t rounded_entries_ = 0;
  AnyPress press_;
  std::vector<Twin> twins_;
  TemporaryFolder folder_;
};

/// Keeps the attention weights of its last call: from the fused kernel, and from tiles.
struct WeighingPress : Press<WeighingPress> {
  static constexpr std::string_view name = "weighing";
  std::shared_ptr<std::pair<at::Tensor, at::Tensor>> weights = std::make_shared<std::pair<at::Tensor, at::Tensor>>();

  Needs needs() const override { return {.queries = 5}; }

  void after_attention(Layer& layer) const override {
    const LayerView view = layer.views().front();
    weights->first = view.received_attention();
    view.for_attention_tiles([&](int64_t, const at::Tensor& tile) { weights->second = tile.sum(2); });
  }
};

Session in_spans(const Model& model, const AnyPress& press, const std::vector<int64_t>& lengths) {
  Session session(model.info(), press);
  for (const int64_t length : lengths) {
    session.seal();
    model.prefill(session, random_tokens(length, session.tokens_seen()));
  }
  return session;
}

}  // namespace

TEST_CASE("random appends, seals, forks, evictions, saves and cancels agree with dense attention under a true mask") {
  uint64_t seed = 0;
  for (const char* const spec :
       {"none", "random(compression_ratio=0.5)", "adakv(knorm, compression_ratio=0.7)",
        "adakv(snapkv(window_size=4), budget=20)", "compactor(compression_ratio=0.4)",
        "decoding(adakv(keydiff), target_size=15, compression_interval=2)",
        "decoding(knorm, target_size=120, compression_interval=2)",
        "dms(knorm, threshold=-5.6, sliding_window_size=5, decoding=true)", "filtering(knorm)"}) {
    int64_t rounded_entries = 0;
    for (const bool slides : {false, true}) {
      for (const RowType type : {RowType::float32, RowType::int8, RowType::int4}) {
        const int64_t short_window = type == RowType::float32 ? 45 : 130;
        const int64_t window = slides ? short_window : 0;
        CAPTURE(spec, window, type, ++seed);
        RandomHistory history(seed, spec, window, type);
        for (int action = 0; action < 40; ++action) history.act();
        rounded_entries += history.rounded_entries();
      }
    }
    CHECK(rounded_entries > 0);
  }
}

TEST_CASE("a ratio applies to each span once, and a budget to all together") {
  const Model& model = tiny().model();
  const KeptTokens alone = in_spans(model, make_press("knorm", Budget::ratio(0.5)), {41}).kept();
  const KeptTokens both = in_spans(model, make_press("knorm", Budget::ratio(0.5)), {41, 21}).kept();
  for (size_t layer = 0; layer < both.size(); ++layer) {
    REQUIRE(both[layer][0].size() == 20 + 10);
    CHECK(std::ranges::equal(alone[layer][0], std::span(both[layer][0]).first(20)));
  }
  CHECK(in_spans(model, make_press("streaming_llm", Budget::count(12)), {41, 21, 3}).kept()[0][0] ==
        joined(span_of(0, 4), span_of(57, 65)));
  CHECK_REFUSED(in_spans(model, make_press("kvzip", Budget::count(12)), {41, 21}), "give it a compression ratio");
}

TEST_CASE("a budget passes over a protected span between others") {
  const Model& model = tiny().model();
  Session session = in_spans(model, make_press("streaming_llm(n_sink=2, budget=6)"), {30});
  model.prefill(session, random_tokens(10), {.protect = true});
  model.prefill(session, random_tokens(20));
  CHECK(session.kept()[1][1] == joined(joined({0, 1}, span_of(30, 40)), span_of(56, 60)));
  CHECK(session.dense(1).positions[1].cpu().equal(at::tensor(session.kept()[1][1]).to(at::kLong)));
}

TEST_CASE("a protected span refuses what would cut it") {
  Session session(tiny().model().info(), make_press("knorm(budget=2)"));
  session.protect_next(4);
  CHECK_REFUSED(Step(session, 5, Phase::context), "passes the end of a protected span");
  CHECK_REFUSED(session.seal(), "4 tokens of a protected span");
  CHECK_REFUSED(session.save(TemporaryFolder() / "cache"), "4 tokens of a protected span");
  tiny().model().forward(session, random_tokens(4), Phase::context);
  CHECK(session.kept()[0][0] == span_of(0, 4));
}

TEST_CASE("every press that acts on the context takes it in chunks, and keeps to its budget") {
  const Model& model = tiny().model();
  for (const auto& [name, spec] : sample_specs()) {
    const AnyPress press = active_press(spec);
    if (!press->needs_whole_context()) continue;
    CAPTURE(spec);
    const Session halved = prefilled(model, press, 400, {}, 128);
    CHECK(halved.stats().peak_bytes < prefilled(model, press, 400).stats().peak_bytes);
    if (name == "auto") {  // Its budget is in bytes.
      CHECK(halved.stats().bytes * 16 <= halved.stats().uncompressed_bytes);
      continue;
    }
    CHECK(halved.stats().entries == 200 * halved.stats().heads);
    const Session counted = prefilled(model, make_press(spec, Budget::count(101)), 400, {.protected_tokens = 7}, 128);
    CHECK(counted.stats().entries == (7 + 101) * counted.stats().heads);
    CHECK(continued(model, counted.fork(), 3).tokens.size() == 3);
  }
}

TEST_CASE("in chunks, a ratio keeps its share also where a press turns it into a count") {
  const AnyPress press =
      make_press("composed(compactor(compression_ratio=0.2), pyramidkv(window_size=2, beta=4, compression_ratio=0.5))");
  CHECK(std::abs(prefilled(tiny().model(), press, 640, {}, 80).stats().entries_per_head() - 256) < 2);
}

TEST_CASE("fastkvzip's window is a share of the span, however much came before it") {
  const AnyPress press =
      make_press("fastkvzip(window_ratio=0.1, path=" + asset("fastkvzip.safetensors") + ")", Budget::ratio(0.5));
  const KeptTokens kept = in_spans(tiny().model(), press, {600, 60}).kept();
  const auto has_middle = [](const auto& head) {
    return std::ranges::any_of(head, [](int32_t token) { return token > 610 && token < 630; });
  };
  CHECK(std::ranges::any_of(kept, [&](const auto& layer) { return std::ranges::any_of(layer, has_middle); }));
}

TEST_CASE("a protected span that leaves the sliding window of every layer gives a warning") {
  for (const std::string family : {"mistral", "gemma3_text"}) {
    Session session(tiny(family).model().info());
    tiny(family).model().prefill(session, random_tokens(20), {.protect = true});
    CHECK(session.warnings().empty());
    tiny(family).model().prefill(session, random_tokens(200));
    CHECK(session.warnings().size() == (family == "mistral" ? 1 : 0));
  }
}

TEST_CASE("a scorer's attention weights leave the sinks their share when a sealed span holds them") {
  const auto weights_after = [](bool is_sealed) {
    const WeighingPress press;
    Session session(tiny().model().info(), press);
    tiny().model().prefill(session, random_tokens(4, 1), {.protect = is_sealed});
    tiny().model().prefill(session, random_tokens(30, 2));
    return *press.weights;
  };
  CHECK(max_difference(weights_after(true).first, weights_after(false).first.slice(2, 4)) < 1e-5);
  CHECK(max_difference(weights_after(true).second, weights_after(false).second.slice(2, 4)) < 1e-5);
}

TEST_CASE("a fork shares a sealed context, which has no slack") {
  const Session context = prefilled(tiny().model(), make_press("adakv(knorm)", Budget::ratio(0.5)), 1000);
  const CacheStats stats = context.stats();
  CHECK(stats.bytes == stats.entries * (2 * 64 * 4 + 4));
  CHECK(stats.shared_bytes == 0);
  const CacheStats answer = continued(tiny().model(), context.fork(), 10).session.stats();
  CHECK(answer.shared_bytes == stats.bytes);
  CHECK(answer.bytes - answer.shared_bytes < stats.bytes / 10);
}

TEST_CASE("a long run of short spans is joined into few parts") {
  const TemporaryFolder folder;
  in_spans(tiny().model(), make_press("knorm", Budget::ratio(0.5)), std::vector<int64_t>(200, 14))
      .save(folder / "cache");
  const json saved = json::parse(read_safetensors(folder / "cache").metadata.at("session"));
  CHECK(saved["layers"][0]["parts"].size() <= 8);
}

TEST_CASE("renumbered keys let a sequence go past the model's maximum length, with the logits of a fresh one") {
  // In a model of one layer, a key depends on its token and its position alone.
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"max_position_embeddings", 64}, {"num_hidden_layers", 1}});
  Safetensors weights = read_safetensors(folder / "model.safetensors");
  std::erase_if(weights.tensors, [](const auto& entry) {
    return entry.first.starts_with("model.layers.") && !entry.first.starts_with("model.layers.0.");
  });
  write_safetensors(folder / "model.safetensors", weights);
  const Model model = Model::load(folder.path(), {.dtype = at::kFloat, .devices = {device()}});

  const std::vector<TokenId> tokens = random_tokens(3000);
  Session session(model.info(), make_press("key_rerotation(streaming_llm)", Budget::count(24)));
  model.prefill(session, std::span(tokens).first(6), {.protect = true});
  CHECK_REFUSED(model.prefill(session, std::span(tokens).subspan(6)), "maximum length");
  model.prefill(session, std::span(tokens).subspan(6), {.chunk = 32});
  CHECK(session.room() == 64 - 6 - 24);

  const KeptTokens kept = session.kept();
  std::vector<TokenId> survivors;
  for (const int32_t token : kept[0][0]) survivors.push_back(tokens[token]);
  Session fresh(model.info());
  model.prefill(fresh, survivors);
  CHECK(max_difference(model.forward(session, random_tokens(5, 1), Phase::question),
                       model.forward(fresh, random_tokens(5, 1), Phase::question)) < 2e-3);

  const auto answer_under = [&](const std::string& inner) {
    const AnyPress press = make_press("decoding(" + inner + ", target_size=24, compression_interval=16)");
    return continued(model, prefilled(model, press, 10), 300).tokens.size();
  };
  CHECK(answer_under("key_rerotation(streaming_llm)") == 300);
  CHECK(answer_under("streaming_llm") == 50);
}
