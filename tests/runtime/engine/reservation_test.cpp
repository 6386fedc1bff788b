#include "engine/drive.hpp"
#include "engine/sequence.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Runs `request` as an engine would. Returns by how much it passed any reservation that it could have had on its way.
int64_t bytes_beyond_reservations(const Model& model, GenerationRequest request) {
  kvpress::detail::Sequence sequence(model, std::move(request), 90);
  kvpress::detail::PrefixStore store(std::nullopt);
  std::vector<std::pair<kvpress::detail::Scheduler, int64_t>> reservations;
  const auto reserve = [&] {
    auto& [scheduler, bytes] = reservations.emplace_back(kvpress::detail::Scheduler({}), 0);
    scheduler.enqueue(0, 0);
    scheduler.plan([&](kvpress::detail::Scheduler::Id /*request*/) { return sequence.demand(store); });
    bytes = scheduler.reserved_bytes();
  };
  reserve();
  sequence.set_grant([&](int64_t total_bytes, std::span<const kvpress::detail::SharedBlock> blocks) {
    for (auto& [scheduler, bytes] : reservations) scheduler.cover(0, total_bytes, blocks);
    return true;
  });
  while (!sequence.is_finished()) {
    if (sequence.prompt_tokens_left() == 0) {
      const Model::Feed feed = sequence.prepare_token().value();  // NOLINT(bugprone-unchecked-optional-access)
      const kvpress::detail::TokenRequest draw = sequence.token_request();
      sequence.accept(kvpress::detail::Forward::next_tokens(model, {&feed, 1}, {&draw, 1})[0]);
    } else if (sequence.advance_prompt(store, {}).sealed_span) {
      sequence.store_prefix(store);
      reserve();
    }
  }
  int64_t most = 0;
  for (const auto& [scheduler, bytes] : reservations) most = std::max(most, scheduler.reserved_bytes() - bytes);
  return most;
}

}  // namespace

TEST_CASE("a request needs no byte beyond its reservation, so that no neighbour can change what it computes") {
  std::mt19937 random(7);
  const std::vector<std::string> specs = specs_without_assets();
  const std::array<const char*, 4> families{"qwen3", "qwen3", "mistral", "gemma3_text"};
  for (size_t round = 0; round < 4 * specs.size(); ++round) {
    const std::string spec = round % 2 == 0 ? "none" : specs[round / 2 % specs.size()];
    const Model& model = tiny(families[random() % families.size()]).model();
    const std::optional<RowType> type = random() % 3 == 0 ? std::optional(RowType::int4) : std::nullopt;
    GenerationRequest request{Session(model.info(), active_press(spec), {.cache_type = type}),
                              random_tokens(1 + static_cast<int64_t>(random() % 80)),
                              {.max_new_tokens = 1 + static_cast<int64_t>(random() % 50), .ignore_stop_tokens = true}};
    request.protect_question = random() % 2 == 0;
    std::vector<int64_t> lengths(1 + random() % 6);
    for (int64_t& length : lengths) {
      length = 1 + static_cast<int64_t>(random() % (random() % 2 == 0 ? 30 : 200));
      request.context.push_back({random_tokens(length, length), /*protect=*/random() % 5 == 0});
    }
    CAPTURE(round, spec, model.info()->name, type.has_value(), lengths, request.question.size(),
            request.protect_question);
    const int64_t excess = bytes_beyond_reservations(model, std::move(request));
    CHECK(excess == 0);
  }
}

TEST_CASE("an answer beyond its reservation is the start of the one that it would be alone") {
  const auto request = [] {
    GenerationRequest open = request_with({}, {20}, 600, {.cache_type = RowType::int4});
    open.reserved_tokens = 1;
    return open;
  };
  Engine ample(tiny().model(), {.cache_limit = 1 << 30});
  ample.submit(request());
  Transcript alone;
  alone.step(ample);
  const int64_t reserved = ample.stats().reserved_bytes;
  const std::vector<float>& whole = alone.drain(ample).answers.at(0).logprobs;
  size_t shortest = whole.size();
  for (int64_t limit = reserved; limit < 3 * reserved; limit += reserved / 8) {
    Engine engine(tiny().model(), {.cache_limit = limit});
    engine.submit(request());
    Transcript limited;
    if (!limited.drain(engine).errors.empty()) continue;
    const std::vector<float>& start = limited.answers.at(0).logprobs;
    CHECK(std::ranges::equal(start, std::span(whole).first(start.size())));
    shortest = std::min(shortest, start.size());
  }
  CHECK(shortest < whole.size());
}

TEST_CASE("a request that can never fit hears so at once, however long the queue") {
  Engine engine(tiny().model(), {.batch_size = 1, .cache_limit = 3'000'000});
  for (const int64_t length : {10, 11, 12, 3000}) engine.submit(request_with({}, {length}, 50));
  Transcript transcript;
  transcript.step(engine);
  CHECK(transcript.errors.contains(3));
  CHECK(transcript.drain(engine).answers.size() == 3);
}

TEST_CASE("a request that just fits is answered alike once its prefixes are stored") {
  const char* const spec = GENERATE("none", "knorm(compression_ratio=0.5)");
  const std::optional<RowType> type = GENERATE(std::optional<RowType>(), RowType::int8);
  const auto request = [&] { return request_with(make_press(spec), {30, 50, 70, 10}, 12, {.cache_type = type}); };
  kvpress::detail::PrefixStore empty(std::nullopt);
  const int64_t cold = kvpress::detail::Sequence(tiny().model(), request(), 512).demand(empty).total_bytes();
  Engine engine(tiny().model(), {.cache_limit = cold});
  const Answer first = answer_from(engine, request());
  check_same_answer(answer_from(engine, request()), first);
}
