#include <kvpress/session/contract.hpp>

#include "core/tensor_digest.hpp"
#include "session/byte_plan.hpp"
#include "session/held_rows.hpp"
#include "session/state.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr int64_t rounding_dim = 64;

std::shared_ptr<const ModelInfo> lone_layer(at::ScalarType type = at::kFloat, int64_t window = 0) {
  ModelInfo info = contract_model();
  info.layers = {{Rope::standard(rounding_dim, 1e6), window, device()}};
  info.head_dim = rounding_dim;
  info.dtype = type;
  return std::make_shared<const ModelInfo>(info);
}

Activations normal_activations(int64_t tokens) {
  const auto heads = [&](int64_t count) { return at::randn({tokens, count, rounding_dim}); };
  return {heads(4), heads(2), heads(2)};
}

/// Feeds tokens [first, end) of `all`, which are on the CPU.
at::Tensor feed_range(Session& session, const Activations& all, int64_t first, int64_t end, Phase phase) {
  const at::ScalarType type = device().is_cpu() ? at::kFloat : session.model()->dtype;
  const auto some = [&](const at::Tensor& rows) { return rows.slice(0, first, end).to(device(), type); };
  Step step(session, end - first, phase);
  return step.finish(step.attend(0, {some(all.queries), some(all.keys), some(all.values)}).to(at::kFloat));
}

/// Feeds `context` tokens at once, and all others one by one. Returns the attention outputs of those.
at::Tensor generate_from(Session& session, const Activations& all, int64_t context) {
  feed_range(session, all, 0, context, Phase::context);
  session.finish_context({}, {});
  std::vector<at::Tensor> outputs;
  for (int64_t token = context; token < all.keys.size(0); ++token)
    outputs.push_back(feed_range(session, all, token, token + 1, Phase::generated));
  return at::cat(outputs);
}

/// With as many layers as a real one, so that one layer's copies weigh little.
Model deep_model() {
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"num_hidden_layers", 30}, {"layer_types", nullptr}});
  return Model::with_random_weights(folder.path(), {.dtype = at::kBFloat16, .devices = {device()}});
}

Session reopened(const std::filesystem::path& file, const Model& model) {
  return Session::load(file, model.info(), [](const std::string& spec) { return make_press(spec); });
}

/// Multiplies the value of token 10 by -3, once, when it is rounded already.
struct RewritingPress : Press<RewritingPress> {
  static constexpr std::string_view name = "rewriting";

  Schedule schedule() const override { return {.context = false, .decoding = true}; }

  void after_attention(Layer& layer) const override {
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const at::Tensor values = layer.view(head).values()[0].clone();
      if (layer.next_position() == 205) values[10] *= -3;
      editing::set_values(layer, head, values);
    }
  }
};

}  // namespace

TEST_CASE("int4 takes at most 84 bytes an entry from 480 tokens on, all counted") {
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16);
  for (const auto& [tokens, chunk] : {std::pair{480, 0}, {480, 100}, {2100, 512}}) {
    CAPTURE(type, tokens, chunk);
    const CacheStats stats = prefilled(tiny("qwen3", type).model(), {}, tokens, {RowType::int4}, chunk).stats();
    CHECK(stats.entries == tokens * stats.heads);
    CHECK(stats.bytes <= 84 * stats.entries);
    // Layer by layer and chunk by chunk, so the exact rows of all are never there together.
    CHECK(stats.peak_bytes < stats.uncompressed_bytes * (chunk > 0 ? 0.55 : 0.7));
  }
}

TEST_CASE("a long generation is rounded as it goes, into few parts, and leaves its document shared") {
  at::manual_seed(1);
  const Activations all = normal_activations(3000);
  Session document(lone_layer(), {}, {.cache_type = RowType::int4, .value_type = RowType::int2});
  feed_range(document, all, 0, 600, Phase::context);
  document.finish_context({}, {});
  Session session = document.fork();
  for (int64_t token = 600; token < 3000; token += 3) feed_range(session, all, token, token + 3, Phase::generated);
  const HeldRows held = held_rows(session);
  CHECK(held.rounded_parts == 3);
  CHECK(held.is_rounded.slice(0, 4, 3000 - 80).all().item<bool>());
  CHECK(session.stats().bytes < int64_t{2} * (3000 * (34 + 18 + 4) + 128 * 516));
  CHECK(session.stats().shared_bytes >= int64_t{2} * 580 * (34 + 18 + 4));
  // The best quantizers of a normal distribution leave 0.097 and 0.34.
  CHECK(relative_error(held.keys, all.keys) < 0.11);
  CHECK(relative_error(held.values, all.values) < 0.38);
  CHECK(max_difference(session.dense(0).keys.transpose(0, 1).cpu(), held.keys) < 1e-4);
  CHECK(session.masked_key_indices(0).numel() == 0);
}

TEST_CASE("outlier channels in keys cost a quantized cache nothing") {
  const int64_t context = GENERATE(10, 300);
  at::manual_seed(2);
  const Activations plain = normal_activations(400);
  const Rope rope = Rope::standard(rounding_dim, 1e6);
  const auto error = [&](const std::function<void(const Activations&)>& change) {
    Activations all{plain.queries.clone(), plain.keys.clone(), plain.values};
    change(all);
    all.queries = rope.rotate(all.queries, at::arange(400).unsqueeze(1));
    all.keys = rope.rotate(all.keys, at::arange(400).unsqueeze(1));
    Session exact(lone_layer());
    Session rounded(lone_layer(), {}, {RowType::int4});
    return relative_error(generate_from(rounded, all, context), generate_from(exact, all, context));
  };
  const double usual = error([](const Activations&) {});
  CHECK(usual > 0.01);
  // As Qwen2's bias in the slowest pair, and Qwen3's norms.
  CHECK(error([](const Activations& all) { all.keys.select(2, 31) += 150; }) < 1.2 * usual);
  CHECK(error([](const Activations& all) {
          all.keys.slice(2, 20, 64, 32) *= 32;
          all.queries.slice(2, 20, 64, 32) /= 32;
        }) < 1.2 * usual);
}

TEST_CASE("keys that are renumbered at every step do not drift") {
  const auto [type, bound] = GENERATE(table<RowType, double>(
      {{RowType::bfloat16, 0.006}, {RowType::float16, 0.001}, {RowType::int8, 0.01}, {RowType::int4, 0.11}}));
  const std::string scorer = GENERATE("streaming_llm", "random");
  CAPTURE(type, scorer);
  at::manual_seed(3);
  const Activations all = normal_activations(400);
  Session session(lone_layer(),
                  make_press("decoding(key_rerotation(" + scorer + "), target_size=200, compression_interval=1)"),
                  {type});
  generate_from(session, all, 190);
  const DenseLayer held = session.dense(0);
  const at::Tensor positions = held.positions.cpu();
  const at::Tensor fed = all.keys.transpose(0, 1).gather(1, positions.unsqueeze(2).expand({-1, -1, rounding_dim}));
  const at::Tensor expected = Rope::standard(rounding_dim, 1e6).shift(fed, at::arange(200, 400) - positions);
  CHECK(relative_error(held.keys, expected) < bound);
  CHECK(relative_error(held.keys.slice(1, 0, 4), expected.slice(1, 0, 4)) < bound);
  if (scorer == "streaming_llm" && type == RowType::int4) CHECK(held_rows(session).is_rounded.sum().item<int>() > 240);
}

TEST_CASE("renumbering moves the rounded keys of earlier spans, protected or not") {
  at::manual_seed(6);
  const Activations all = normal_activations(900);
  const auto in_three_spans = [&](RowType type) {
    Session session(lone_layer(), make_press("key_rerotation(random)", Budget::ratio(0.5)), {type});
    feed_range(session, all, 0, 300, Phase::context);
    session.protect_all();
    feed_range(session, all, 300, 600, Phase::context);
    session.protect_next(20);
    feed_range(session, all, 600, 620, Phase::context);
    feed_range(session, all, 620, 900, Phase::context);
    return session;
  };
  const Session rounded = in_three_spans(RowType::int8);
  const Session exact = in_three_spans(RowType::float32);
  REQUIRE(rounded.kept() == exact.kept());
  CHECK(relative_error(rounded.dense(0).keys, exact.dense(0).keys.cpu()) < 0.01);
  CHECK(held_rows(rounded).is_rounded.slice(0, 620).sum().item<int>() > 250);
}

TEST_CASE("many short turns share a rounded part") {
  const Activations all = normal_activations(1500);
  Session session(lone_layer(), make_press("knorm", Budget::ratio(0.5)), {RowType::int4});
  for (int64_t first = 0; first < 1500; first += 15) {
    feed_range(session, all, first, first + 15, Phase::context);
    session.seal();
  }
  CHECK(held_rows(session).rounded_parts == 2);
  CHECK(session.stats().bytes < 72 * session.stats().entries + int64_t{2} * 48 * 516);
}

TEST_CASE("every press keeps about as much of a quantized cache, in chunks and in a long answer") {
  const Model& model = tiny().model();
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const auto entries = [&, press = active_press(spec, 0.3)](RowType type) {
      const Generation answer = continued(model, prefilled(model, press, 270, {type}, 90), 30);
      CHECK(std::isfinite(answer.logprobs.back()));
      return answer.session.stats().entries_per_head();
    };
    CHECK(std::abs(entries(RowType::int8) - entries(RowType::float32)) < 5);
  }
}

TEST_CASE("a press that rewrites one rounded value changes no other row") {
  at::manual_seed(4);
  const Activations all = normal_activations(230);
  Session rewritten(lone_layer(), RewritingPress(), {RowType::int4});
  Session untouched(lone_layer(), {}, {RowType::int4});
  generate_from(rewritten, all, 200);
  generate_from(untouched, all, 200);
  const HeldRows got = held_rows(rewritten);
  const HeldRows expected = held_rows(untouched);
  CHECK(relative_error(got.values[10], expected.values[10] * -3) < 0.15);
  got.values[10] = expected.values[10];
  CHECK((got.keys.equal(expected.keys) && got.values.equal(expected.values)));
  CHECK(got.is_rounded.equal(expected.is_rounded));
}

TEST_CASE("a press chooses among rounded entries as among exact ones") {
  for (const char* const spec : {"decoding(streaming_llm, target_size=150, compression_interval=9)",
                                 "decoding(random, target_size=150, compression_interval=9)", "filtering(knorm)",
                                 "dms(knorm, threshold=-8, sliding_window_size=90, decoding=true)"}) {
    CAPTURE(spec);
    at::manual_seed(5);
    const Activations all = normal_activations(330);
    Session exact(lone_layer(), make_press(spec));
    Session rounded(lone_layer(), make_press(spec), {RowType::int2});
    generate_from(exact, all, 85);
    generate_from(rounded, all, 85);
    CHECK(rounded.kept() == exact.kept());
    CHECK(held_rows(rounded).is_rounded.any().item<bool>());
  }
}

TEST_CASE("one recorded prefill gives each quantized type as a direct prefill does") {
  const Model& model = tiny(GENERATE("qwen3", "gemma3_text")).model();
  const std::vector<TokenId> tokens = random_tokens(200);
  Session recording(model.info(), {}, {.record = Needs{.queries = Needs::all}});
  model.prefill(recording, tokens);
  for (const char* const spec : {"none", "snapkv(compression_ratio=0.3)", "kvzip(compression_ratio=0.3)"}) {
    CAPTURE(spec);
    Session forked = recording.fork_with(make_press(spec), RowType::int4, RowType::int3);
    model.finish_context(forked, tokens, {});
    Session direct(model.info(), make_press(spec), {.cache_type = RowType::int4, .value_type = RowType::int3});
    model.prefill(direct, tokens);
    CHECK(forked.stats().bytes == direct.stats().bytes);
    CHECK(continued(model, forked.fork(), 4).logprobs == continued(model, direct.fork(), 4).logprobs);
  }
  CHECK_REFUSED(recording.fork_with({}, RowType::bfloat16, {}), "cannot stand for");
}

TEST_CASE("rounded keys turn when LongRoPE switches") {
  ModelInfo info = *lone_layer();
  info.long_rope = {.rope = Rope::standard(rounding_dim, 1e7), .after = 210};
  const auto model = std::make_shared<const ModelInfo>(info);
  const Activations all = normal_activations(300);
  Session exact(model);
  Session rounded(model, {}, {RowType::int8});
  generate_from(exact, all, 200);
  generate_from(rounded, all, 200);
  CHECK(relative_error(rounded.dense(0).keys, exact.dense(0).keys.cpu()) < 0.015);
}

TEST_CASE("the expected peak of a quantized cache is never passed") {
  for (const char* const spec :
       {"none", "knorm(compression_ratio=0.3)", "adakv(snapkv, budget=300)", "kvzip(compression_ratio=0.3)",
        "decoding(knorm, target_size=400, compression_interval=20)", "filtering(knorm)",
        "decoding(key_rerotation(knorm), target_size=400, compression_interval=20)"}) {
    for (const int64_t chunk : {0, 100}) {
      CAPTURE(spec, chunk);
      const Model& model = tiny().model();
      Session session(model.info(), make_press(spec), {RowType::int4});
      const auto expected = [&](const kvpress::detail::Workload& work) {
        return kvpress::detail::expected_peak(session, work).bytes();
      };
      const int64_t of_context = expected({.context_tokens = 700, .longest_span = 700, .chunk = chunk});
      model.prefill(session, random_tokens(700), {.chunk = chunk});
      CHECK(session.stats().peak_bytes <= of_context);
      if (chunk == 0) continue;
      const int64_t of_answer = expected({.question_tokens = 10, .new_tokens = 80});
      kvpress::detail::state_of(session).meter.set_peak(0);
      const Generation answer = continued(model, std::move(session), 80);
      CHECK(answer.session.stats().peak_bytes <= of_answer);
    }
  }
}

TEST_CASE("a limit lets a quantized cache keep far more than a 16-bit one") {
  const Model model = deep_model();
  const auto budget = [&](RowType type) {
    Session session(model.info(), make_press("knorm"), {.cache_type = type, .cache_limit = 30'000'000});
    kvpress::detail::fit_to_limits(session, {.context_tokens = 30'000, .longest_span = 30'000});
    return session.press()->target()->kept(30'000);
  };
  CHECK(budget(RowType::int4) > 2 * budget(RowType::bfloat16));
}

TEST_CASE("under a limit, a press of the whole context gets chunks that fit before they are rounded") {
  const char* const spec = GENERATE("auto(shrink=12)", "kvzip(compression_ratio=0.5)");
  const Model& model = tiny().model();
  const auto chunk = [&](RowType type) {
    Session session(model.info(), make_press(spec), {.cache_type = type, .cache_limit = 2'000'000});
    return kvpress::detail::fit_to_limits(session, {.context_tokens = 3000, .longest_span = 3000});
  };
  const int64_t token_bytes = prefilled(model, {}, 1).stats().uncompressed_bytes;
  for (const RowType type : {RowType::int8, RowType::int2}) CHECK(chunk(type) * token_bytes <= 2'000'000 / 4);
}

TEST_CASE("the expected peak under auto counts what it frees, and is not passed") {
  const RowType type = GENERATE(RowType::bfloat16, RowType::int2);
  const auto expected = [&](const Model& model, const char* spec, int64_t tokens = 2048) {
    const Session session(model.info(), make_press(spec), {type});
    const kvpress::detail::Workload work{.context_tokens = tokens, .longest_span = tokens, .chunk = 256};
    return kvpress::detail::expected_peak(session, work).bytes();
  };
  const Model deep = deep_model();
  const int64_t uncompressed = 8192 * prefilled(deep, {}, 1).stats().uncompressed_bytes;
  CHECK(expected(deep, "auto(shrink=8)", 8192) < uncompressed / 2);
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  const Session session = prefilled(model, make_press("auto(shrink=8)"), 2048, {type}, 256);
  CHECK(session.stats().peak_bytes <= expected(model, "auto(shrink=8)"));
}

TEST_CASE("a quantized cache that was saved in the middle of an answer opens in a model of another type") {
  const Model& narrow = tiny("qwen3", at::kBFloat16).model();
  const Generation begun = continued(narrow, prefilled(narrow, {}, 200, {RowType::int8}), 5);
  const TemporaryFolder folder;
  begun.session.save(folder / "cache");
  const Model& wide = tiny("qwen3").model();
  const Generation resumed = continued(wide, reopened(folder / "cache", wide), 1);
  CHECK(resumed.session.stats().compression_ratio() == 0);
  CHECK(max_difference(resumed.logprobs, continued(narrow, begun.session.fork(), 1).logprobs) < 0.1);
}

TEST_CASE("a value type needs keys and values that are both quantized") {
  CHECK_REFUSED(Session(lone_layer(), {}, {.value_type = RowType::int4}), "both quantized");
  CHECK_REFUSED(Session(lone_layer(), {}, {.cache_type = RowType::int4, .value_type = RowType::float16}),
                "both quantized");
}

TEST_CASE("a saved cache with a valid checksum is refused if its rounded parts are unsound") {
  const Model& model = tiny().model();
  const TemporaryFolder folder;
  prefilled(model, {}, 100, {RowType::int4}).save(folder / "cache");
  const auto load_edited = [&](const std::function<void(json&, std::map<std::string, at::Tensor>&)>& edit) {
    Safetensors file = read_safetensors(folder / "cache");
    json session = json::parse(file.metadata.at("session"));
    edit(session, file.tensors);
    file.metadata["session"] = session.dump();
    file.metadata.erase("checksum");
    uint64_t state = 0;
    for (const auto& [key, value] : file.metadata)
      state = kvpress::detail::digest(kvpress::detail::digest(state, key), value);
    file.metadata["checksum"] = fmt::format("{:016x}", kvpress::detail::digest(state, file.tensors));
    write_safetensors(folder / "edited", file);
    return reopened(folder / "edited", model);
  };
  CHECK(load_edited([](json&, auto&) {}).tokens_seen() == 100);
  for (const auto& [place, value, message] :
       std::vector<std::tuple<std::string, json, std::string>>{{"/layers/0/rounded/0/type", "float32", "type"},
                                                               {"/layers/0/rounded/0/value_type", "int3", "values"},
                                                               {"/layers/0/rounded/0/calibration", 1, "calibration"},
                                                               {"/layers/0/rounded/0/first", 5, "lengths"},
                                                               {"/layers/0/rounded/0/lengths", {1}, "lengths"},
                                                               {"/layers/0/parts/0/type", "int3", "type"},
                                                               {"/layers/0/rounded_until", 101, "rounded_until"},
                                                               {"/layers/0/horizon", 100'000, "horizon"},
                                                               {"/layers/0/parts/0/type", "int4", "parts.0.keys"},
                                                               {"/value_type", "float32", "both quantized"}}) {
    CAPTURE(place);
    const auto edit = [&, at = json::json_pointer(place), to = value](json& session, auto&) { session[at] = to; };
    CHECK_REFUSED(load_edited(edit), message);
  }
  const auto with_tensor = [&](const std::string& name, const std::function<at::Tensor(const at::Tensor&)>& change) {
    return load_edited([&](json&, auto& tensors) { tensors[name] = change(tensors.at(name)); });
  };
  const auto shorter = [](const at::Tensor& rows) { return rows.slice(0, 1).contiguous(); };
  CHECK_REFUSED(with_tensor("layers.0.calibrations.0", shorter), "calibrations.0");
  CHECK_REFUSED(with_tensor("layers.0.calibrations.0", [](const at::Tensor& rows) { return rows * 0; }),
                "calibrations");
  CHECK_REFUSED(with_tensor("layers.0.state.kvpress.query_energy", shorter), "query_energy");
  CHECK_REFUSED(with_tensor("layers.0.rounded.0.positions", [](const at::Tensor& rows) { return rows + 1; }),
                "positions");
  const auto into_rounded = [](const at::Tensor& positions) { return at::where(positions == 3, 4, positions); };
  CHECK_REFUSED(with_tensor("layers.0.parts.0.positions", into_rounded), "another part");
}
