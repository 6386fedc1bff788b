#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("what requests copy of a shared context counts against the engine's limit") {
  const char* const spec = GENERATE("none", "knorm(budget=5000)", "key_rerotation(knorm, compression_ratio=0.01)");
  CAPTURE(spec);
  const Session context = prefilled(tiny().model(), make_press(spec), 260);
  const int64_t limit = 9 * context.stats().bytes;
  Engine engine(tiny().model(), {.prefill_tokens_per_step = 0, .cache_limit = limit, .prefix_bytes = 0});
  for (uint64_t seed = 0; seed < 6; ++seed) {
    engine.submit({.session = context.fork(),
                   .question = {7},
                   .options = {.max_new_tokens = 3, .ignore_stop_tokens = true},
                   .context = {{random_tokens(140, seed)}, {random_tokens(5, seed)}}});
  }
  // Requests of equal length that end in one step have run together.
  size_t answered = 0;
  while (!engine.is_idle()) {
    int64_t bytes = context.stats().bytes;
    for (const Event& event : engine.step()) {
      const auto* const finished = std::get_if<Event::Finished>(&event.what);
      if (finished == nullptr) continue;
      const CacheStats stats = finished->answer.session.stats();
      bytes += stats.bytes - stats.shared_bytes;
      answered += finished->answer.tokens.size() == 3 ? 1 : 0;
    }
    CHECK(bytes <= limit);
  }
  CHECK(answered == 6);
}

TEST_CASE("an ample limit on the engine changes no answer") {
  const auto check = [](const Model& model, const std::function<GenerationRequest()>& request) {
    Engine engine(model, {.prefill_chunk = 0, .cache_limit = int64_t{1} << 36});
    CHECK(answer_from(engine, request()).logprobs == generate(model, request()).logprobs);
  };
  const GenerateOptions options{.max_new_tokens = 12, .ignore_stop_tokens = true};
  const Model& long_rope = tiny("phi3").model();
  const Session before_switch = prefilled(long_rope, {}, long_rope.info()->long_rope->after - 9);
  check(long_rope, [&] { return GenerationRequest{before_switch.fork(), random_tokens(5), options}; });
  for (const char* const spec :
       {"finch(budget=9)", "decoding(key_rerotation(streaming_llm), target_size=9, compression_interval=2)"}) {
    check(tiny().model(), [&] {
      GenerationRequest request = request_with(make_press(spec), {500, 30}, 12, {.cache_type = RowType::int4});
      request.context[0].protect = request.options.protect_prompt = true;
      return request;
    });
  }
}

TEST_CASE("an answer that reaches its cache limit is cut off and kept, under every decoding press") {
  for (const char* const spec : {"none", "compression_ratio_decoding(knorm, compression_interval=7)",
                                 "filtering(knorm)", "decoding(knorm, compression_interval=300, target_size=290)"}) {
    CAPTURE(spec);
    const Generation answer =
        generate(tiny().model(), request_with(make_press(spec), {}, 2000, {.cache_limit = 400'000}));
    CHECK((answer.tokens.size() > 30 && answer.tokens.size() < 2000));
    CHECK(answer.session.stats().peak_bytes <= 400'000);
    CHECK(std::ranges::count(answer.session.warnings(), "an answer is cut off at the cache limit") == 1);
  }
}

TEST_CASE("a sequence that passes its limit in a step of several tokens harms no other") {
  const Model& model = tiny().model();
  const std::vector<TokenId> tokens = random_tokens(40);
  Session alone(model.info());
  Session healthy(model.info());
  Session doomed(model.info(), {}, {.cache_limit = 100'000});
  const std::array<Model::Feed, 2> batch{{{&doomed, tokens, Phase::context}, {&healthy, tokens, Phase::context}}};
  const Step::Outcome outcome = model.forward_each(batch);
  REQUIRE((outcome.failures[0] && !outcome.failures[1]));
  CHECK_THROWS_AS(std::rethrow_exception(outcome.failures[0]), OverCacheLimit);
  CHECK(max_difference(outcome.result[1], model.forward(alone, tokens, Phase::context)[0]) < 1e-4);
  CHECK(healthy.tokens_seen() == 40);
  CHECK_REFUSED(doomed.stats(), "failed");
}

TEST_CASE("32 questions at once take the bytes of one context and their own tails") {
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"max_position_embeddings", 8192}});
  const Model model = Model::load(folder.path(), {.dtype = at::kFloat, .devices = {device()}});
  const Session context = prefilled(model, {}, device().is_cpu() ? 4096 : 512);
  const int64_t one = context.stats().bytes;
  const int64_t tail = (5 + 4 + 64) * one / context.tokens_seen();
  Engine engine(model, {.batch_size = 32, .cache_limit = one * 13 / 10 + 32 * tail});
  for (uint64_t seed = 0; seed < 32; ++seed)
    engine.submit({context.fork(), random_tokens(5, seed), {.max_new_tokens = 4, .ignore_stop_tokens = true}});
  Transcript transcript;
  transcript.step(engine);
  CHECK(engine.stats().running == 32);
  REQUIRE(transcript.drain(engine).answers.size() == 32);
  for (const auto& [id, answer] : transcript.answers) {
    CHECK(answer.tokens.size() == 4);
    CHECK(answer.session.stats().shared_bytes == one);
    CHECK(answer.session.stats().bytes <= one + tail);
  }
}

TEST_CASE("requests wait for bytes, and one that can never fit fails alone") {
  Engine engine(tiny().model(), {.cache_limit = 3'000'000, .prefix_bytes = 0});
  for (const int64_t length : {300, 301, 3000, 302}) engine.submit(request_with({}, {length}, 6));
  Transcript transcript;
  transcript.step(engine);
  CHECK((engine.stats().running == 1 && engine.stats().waiting == 2));
  CHECK(transcript.drain(engine).answers.size() == 3);
  CHECK_THAT(transcript.errors.at(2), Catch::Matchers::ContainsSubstring("above the engine's limit of 3000000"));
}

TEST_CASE("under an engine's limit, every press's reservation holds its whole answer") {
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    Engine engine(tiny().model(), {.prefill_chunk = 90, .cache_limit = 1 << 30});
    engine.submit(request_with(active_press(spec), {150, 40}, 70));
    Transcript transcript;
    transcript.step(engine);
    const int64_t reserved = engine.stats().reserved_bytes;
    CAPTURE(transcript.drain(engine).errors);
    CHECK(transcript.answers.at(0).tokens.size() == 70);
    CHECK(transcript.answers.at(0).session.stats().peak_bytes <= reserved);
  }
}
