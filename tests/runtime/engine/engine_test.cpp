#include <kvpress/presses/decoding.hpp>
#include <random>
#include <thread>

#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Goes wrong in the second layer, once the sequence has `from_token` tokens.
struct FaultyScorer : ScorerPress<FaultyScorer> {
  static constexpr std::string_view name = "faulty";
  int64_t from_token = 0;
  bool throws = false;

  static void options(auto& self, auto&& option) {
    option("from_token", self.from_token, "where it goes wrong");
    option("throws", self.throws, "in place of giving NaN");
  }

  at::Tensor score(const LayerView& view) const override {
    if (view.layer_index() != 1 || view.next_position() < from_token) return view.key_norms();
    if (throws) throw std::runtime_error("the plugin broke");
    return view.key_norms() * NAN;
  }
};

AnyPress faulty_press(bool throws, bool while_decoding) {
  FaultyScorer scorer;
  scorer.from_token = while_decoding ? 60 : 0;
  scorer.throws = throws;
  if (!while_decoding) return scorer.with(Budget::ratio(0.5));
  DecodingPress press(scorer);
  press.target_size = 20;
  press.compression_interval = 3;
  return press;
}

/// Of different presses, cache types and lengths.
GenerationRequest varied_request(size_t index) {
  const std::array specs{"none", "adakv(snapkv, budget=30)", "kvzip(compression_ratio=0.5)", "finch(budget=20)",
                         "decoding(knorm, target_size=25, compression_interval=4)"};
  const std::array types{RowType::float32, RowType::int8, RowType::bfloat16, RowType::int4};
  const auto length = static_cast<int64_t>(index);
  GenerationRequest request = request_with(make_press(specs[index % specs.size()]), {40 + 31 * length, 9}, 12 + length,
                                           {.cache_type = types[index % types.size()]});
  request.options.temperature = index % 2 == 0 ? 0 : 1;
  request.prefill_chunk = 64;
  return request;
}

const Generation& varied_alone(size_t index) {
  static std::map<size_t, Generation> known;
  if (!known.contains(index)) known.emplace(index, generate(tiny().model(), varied_request(index)));
  return known.at(index);
}

}  // namespace

TEST_CASE("an engine's answer is that of one pass over all the tokens") {
  Engine engine(tiny().model(), {.prefill_chunk = 3});
  const Answer answer = answer_from(engine, request_with({}, {20, 7, 100}, 8));
  std::vector<TokenId> all;
  for (const int64_t length : {20, 7, 100}) all = joined(all, random_tokens(length, length));
  all = joined(joined(all, random_tokens(5, 1)), answer.tokens);
  Session whole(tiny().model().info());
  const at::Tensor logprobs =
      tiny().model().forward(whole, all, Phase::context, Logits::all).log_softmax(1).slice(0, -9, -1);
  CHECK(max_difference(std::get<0>(logprobs.max(1)), at::tensor(answer.logprobs)) < 1e-4);
}

TEST_CASE("a NaN score, a throwing plugin or a cancel costs one request, whatever presses and types share its batch") {
  Engine engine(tiny().model(), {.prefill_tokens_per_step = 0});
  for (size_t i = 0; i < 7; ++i) engine.submit(varied_request(i));
  std::map<RequestId, std::string> causes;
  for (const bool throws : {false, true}) {
    for (const bool while_decoding : {false, true}) {
      causes[engine.submit(request_with(faulty_press(throws, while_decoding), {50}, 20))] =
          throws ? "the plugin broke" : "faulty gave a NaN score in layer 1";
    }
  }
  GenerationRequest throwing = request_with({}, {10}, 20);
  throwing.on_token = [](TokenId, const at::Tensor&) { throw std::logic_error("the caller broke"); };
  causes[engine.submit(std::move(throwing))] = "the caller broke";
  const RequestId cancelled = engine.submit(varied_request(1));

  Transcript transcript;
  for (int step = 0; step < 4; ++step) transcript.step(engine);
  engine.cancel(cancelled);
  transcript.drain(engine);
  CHECK(transcript.errors == causes);
  for (size_t i = 0; i < 7; ++i) check_same_answer(transcript.answers.at(static_cast<RequestId>(i)), varied_alone(i));
  CHECK(transcript.answers.at(cancelled).cancelled);
  CHECK(std::ranges::equal(transcript.tokens[cancelled], std::span(varied_alone(1).tokens).first(4)));
}

TEST_CASE("random arrivals and cancels change no request's tokens") {
  std::mt19937_64 random(GENERATE(1, 2));
  Engine engine(tiny().model(), {.batch_size = 4, .prefill_tokens_per_step = 64, .cache_limit = 6'000'000});
  Transcript transcript;
  std::vector<size_t> kinds;
  while (kinds.size() < 16 || !engine.is_idle()) {
    if (kinds.size() < 16 && random() % 3 == 0) engine.submit(varied_request(kinds.emplace_back(random() % 7)));
    if (random() % 6 == 0) engine.cancel(static_cast<RequestId>(kinds.size() - random() % 5));
    transcript.step(engine);
    REQUIRE(engine.stats().reserved_bytes <= 6'000'000);
  }
  REQUIRE(transcript.answers.size() == 16);
  int64_t cancels = 0;
  for (const auto& [id, answer] : transcript.answers) {
    const std::vector<TokenId>& alone = varied_alone(kinds[id]).tokens;
    CHECK(std::ranges::equal(answer.tokens,
                             std::span(alone).first(answer.cancelled ? answer.tokens.size() : alone.size())));
    cancels += answer.cancelled ? 1 : 0;
  }
  CHECK((cancels > 0 && cancels < 16));
  CHECK(engine.stats().reserved_bytes == 0);
}

TEST_CASE("generate_batch() finishes the sequences that are under way before it throws") {
  size_t next = 0;
  size_t finished = 0;
  const auto next_request = [&] {
    return next++ == 3 ? request_with(faulty_press(false, true), {55}, 20) : varied_request(next - 1);
  };
  const auto done = [&](int64_t index, const Generation& generation) {
    check_same_answer(generation, varied_alone(index));
    ++finished;
  };
  CHECK_REFUSED(generate_batch(tiny().model(), 4, next_request, done), "NaN score");
  CHECK(finished == 3);
}

TEST_CASE("a long prefill holds up neither another's tokens nor a short question") {
  Engine engine(tiny().model(), {.prefill_chunk = 100, .prefill_tokens_per_step = 100});
  const RequestId long_one = engine.submit(request_with({}, {1000}, 2));
  const RequestId short_one = engine.submit(request_with({}, {20}, 30));
  Transcript transcript;
  for (int step = 0; step < 10; ++step) transcript.step(engine);
  CHECK(transcript.tokens[short_one].size() == 10);
  CHECK(transcript.tokens[long_one].empty());
  CHECK(transcript.drain(engine).answers.size() == 2);
}

TEST_CASE("other threads may submit and cancel while one steps") {
  Engine engine(tiny().model(), {.batch_size = 3});
  std::vector<std::jthread> clients;
  for (int client = 0; client < 3; ++client) {
    clients.emplace_back([&engine, request = request_with({}, {}, 5)] {
      for (int i = 0; i < 10; ++i) {
        const RequestId id = engine.submit({request.session.fork(), request.question, request.options});
        if (i % 5 == 0) engine.cancel(id);
      }
    });
  }
  Transcript transcript;
  while (transcript.answers.size() + transcript.errors.size() < 30) transcript.step(engine);
  const Generation alone = generate(tiny().model(), request_with({}, {}, 5));
  CHECK(transcript.errors.empty());
  for (const auto& [id, answer] : transcript.answers) CHECK((answer.cancelled || answer.tokens == alone.tokens));
}

TEST_CASE("a request that is not valid is refused at once") {
  Engine engine(tiny().model());
  CHECK_REFUSED(engine.submit(request_with({}, {4000, 100}, 1)), "maximum length is 4096");
  CHECK_REFUSED(engine.submit(request_with(make_press("compactor(budget=9)"), {20, 20}, 1)),
                "give it a compression ratio");
  CHECK_REFUSED(engine.submit({Session(tiny("llama").model().info()), {1}}), "another model");
  CHECK_REFUSED(engine.submit({Session(tiny().model().info()), {1}, {.stop = {"."}}}), "tokenizer");
  CHECK_REFUSED(Engine(tiny().model(), {.cache_limit = -1}), "negative");
  CHECK(engine.is_idle());
}

TEST_CASE("a decoding press leaves a protected prompt alone, and shares it") {
  const Session context =
      prefilled(tiny().model(), make_press("decoding(knorm, target_size=8, compression_interval=4)"), 200);
  const Generation answer = generate(
      tiny().model(),
      {context.fork(), random_tokens(5), {.max_new_tokens = 41, .ignore_stop_tokens = true, .protect_prompt = true}});
  const std::vector<int32_t> kept = answer.session.kept()[2][1];
  REQUIRE(kept.size() == 205 + 8);
  CHECK(kept[204] == 204);
  CHECK(answer.session.stats().shared_bytes == context.stats().bytes);
}

TEST_CASE("a request that is cancelled at any point of its prompt gives a session that can go on") {
  for (const char* const spec : {"kvzip(compression_ratio=0.5)", "decoding(knorm)"}) {
    for (int steps = 0; steps < 8; ++steps) {
      CAPTURE(spec, steps);
      Engine engine(tiny().model(), {.prefill_chunk = 4, .prefill_tokens_per_step = 4});
      GenerationRequest request = request_with(make_press(spec), {10, 9}, 50);
      request.context[0].protect = request.options.protect_prompt = true;
      const RequestId id = engine.submit(std::move(request));
      Transcript transcript;
      for (int step = 0; step < steps; ++step) transcript.step(engine);
      engine.cancel(id);
      Session& session = transcript.drain(engine).answers.at(id).session;
      CHECK(
          std::ranges::none_of(session.warnings(), [](const auto& text) { return text.find("chunks") != text.npos; }));
      session.seal();
      tiny().model().prefill(session, random_tokens(20));
      CHECK(continued(tiny().model(), session.fork(), 2).tokens.size() == 2);
    }
  }
}
