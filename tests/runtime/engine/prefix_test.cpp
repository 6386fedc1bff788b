#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("a warm answer equals a cold one, under every press") {
  const int64_t limit = GENERATE(0, 1 << 30);
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec, limit);
    const auto request = [press = active_press(spec)](const std::vector<int64_t>& spans) {
      GenerationRequest with_system = request_with(press, spans, 4);
      with_system.context[0].protect = true;
      return with_system;
    };
    Engine warm(tiny().model(), {.prefill_chunk = 50, .cache_limit = limit});
    Engine cold(tiny().model(), {.prefill_chunk = 50, .prefix_bytes = 0});
    CHECK(answer_from(warm, request({6, 70, 20, 11})).cached_tokens == 0);
    const Answer hit = answer_from(warm, request({6, 70, 20, 33}));
    const Answer miss = answer_from(cold, request({6, 70, 20, 33}));
    CHECK(hit.cached_tokens == 96);
    CHECK(hit.logprobs == miss.logprobs);
    CHECK(hit.session.kept() == miss.session.kept());
  }
}

TEST_CASE("a prefix is found only under the settings and the tokens that made it") {
  Engine engine(tiny().model());
  const AnyPress press = make_press("random", Budget::ratio(0.5));
  const auto cached = [&](GenerationRequest request) { return answer_from(engine, std::move(request)).cached_tokens; };
  const auto changed = [&](const std::function<void(GenerationRequest&)>& change) {
    GenerationRequest request = request_with(press, {30, 20}, 1);
    change(request);
    return cached(std::move(request));
  };
  CHECK(cached(request_with(press, {30, 20}, 0)) == 0);
  CHECK(cached(request_with(press, {30, 20}, 0)) == 50);
  CHECK(cached(request_with(press, {30, 20}, 1)) == 50);
  CHECK(cached(request_with(press, {20}, 1)) == 0);
  CHECK(cached(request_with(press.with(Budget::ratio(0.6)), {30, 20}, 1)) == 0);
  CHECK(cached(request_with(press, {30, 20}, 1, {.cache_type = RowType::int8})) == 0);
  CHECK(cached(request_with(press, {30, 20}, 1, {.cache_type = RowType::int8, .value_type = RowType::int4})) == 0);
  CHECK(cached(request_with(press, {30, 20}, 1, {.protected_tokens = 1})) == 0);
  CHECK(cached(request_with(press, {30, 20}, 1, {.seed = 1})) == 0);
  CHECK(changed([](GenerationRequest& request) { request.prefill_chunk = 7; }) == 0);
  CHECK(changed([](GenerationRequest& request) { ++request.context[1].tokens.back(); }) == 30);
  CHECK(changed([](GenerationRequest& request) { request.context[1].protect = true; }) == 30);
  CHECK(changed([&](GenerationRequest& request) { request.session = prefilled(tiny().model(), press, 4); }) == 0);
}

TEST_CASE("requests that arrive together feed their common document once, and keep their warnings apart") {
  Engine engine(tiny().model());
  GenerationRequest first = request_with({}, {600}, 3);
  first.session.warn("of the first request");
  engine.submit(std::move(first));
  engine.submit(request_with({}, {600}, 3));
  Transcript transcript;
  transcript.drain(engine);
  CHECK(transcript.answers.at(1).cached_tokens == 600);
  CHECK(transcript.answers.at(0).session.warnings().size() == 1);
  CHECK(transcript.answers.at(1).session.warnings().empty());
}

TEST_CASE("the store drops the least recently used prefix first, and leaves before their parents") {
  const int64_t token_bytes = prefilled(tiny().model(), {}, 1).stats().bytes;
  Engine engine(tiny().model(), {.prefix_bytes = 700 * token_bytes});
  const auto cached = [&](const std::vector<int64_t>& spans) {
    const int64_t tokens = answer_from(engine, request_with({}, spans, 1)).cached_tokens;
    CHECK(engine.stats().prefix_bytes <= 700 * token_bytes);
    return tokens;
  };
  cached({400, 100});
  cached({400, 101});
  CHECK(engine.stats().prefix_bytes == 601 * token_bytes);
  CHECK(cached({400, 100}) == 500);
  cached({400, 102});
  CHECK(cached({400, 100}) == 500);
  CHECK(cached({400, 101}) == 400);
  CHECK(cached({800}) == 0);
  CHECK(cached({800}) == 0);
}

TEST_CASE("the old states of a chat go before any other prefix, and one that is asked for again stays") {
  const int64_t token_bytes = prefilled(tiny().model(), {}, 1).stats().bytes;
  Engine engine(tiny().model(), {.prefix_bytes = 1400 * token_bytes});
  const auto cached = [&](const std::vector<int64_t>& spans) {
    return answer_from(engine, request_with({}, spans, 1)).cached_tokens;
  };
  cached({300});
  std::vector<int64_t> chat{100, 50};
  cached(chat);
  CHECK(cached({100}) == 100);
  for (int64_t tokens = 150; tokens < 900; tokens += 50) {
    chat.push_back(50);
    CHECK(cached(chat) == tokens);
  }
  CHECK(cached({300}) == 300);
  CHECK(cached({100}) == 100);
}

TEST_CASE("stored prefixes make way for a request that needs their bytes") {
  const int64_t token_bytes = prefilled(tiny().model(), {}, 1).stats().bytes;
  Engine engine(tiny().model(), {.prefill_chunk = 100, .cache_limit = 1000 * token_bytes});
  answer_from(engine, request_with({}, {600}, 1));
  CHECK(engine.stats().prefix_bytes == 600 * token_bytes);
  engine.submit(request_with({}, {601}, 9));
  Transcript transcript;
  for (transcript.step(engine); !engine.is_idle(); transcript.step(engine)) {
    const EngineStats stats = engine.stats();
    CHECK((stats.cache_bytes > 600 * token_bytes && stats.cache_bytes <= 1000 * token_bytes));
  }
  CHECK(transcript.answers.at(1).tokens.size() == 9);
  CHECK(engine.stats().prefix_bytes == 601 * token_bytes);
}
