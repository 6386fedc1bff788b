#include <random>

#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("a short request that arrives during a long prefill gets a token within the same step") {
  Engine engine(tiny().model(), {.prefill_chunk = 0, .prefill_slice_seconds = 0});
  const RequestId talker = engine.submit(request_with({}, {}, 100));
  engine.step();
  const RequestId reader = engine.submit(request_with(make_press("kvzip", Budget::ratio(0.5)), {600}, 1));
  std::map<RequestId, int> events;
  std::optional<RequestId> latecomer;
  engine.step([&](const Event& event) {
    ++events[event.request];
    if (!latecomer) latecomer = engine.submit(request_with({}, {20}, 100));
  });
  CHECK(events[talker] > 1);
  CHECK(events[latecomer.value()] > 0);
  CHECK(events[reader] == 0);
}

TEST_CASE("pauses, with arrivals and cancels in them, change no answer and pass no limit") {
  constexpr int64_t limit = 5'000'000;
  const std::vector<std::string> specs{"none", "auto(shrink=8)", "kvzip(compression_ratio=0.5)", "snapkv(budget=80)"};
  const auto request = [&](size_t kind) {
    const std::vector<int64_t> spans = kind % 3 == 0 ? std::vector<int64_t>{300, 70} : std::vector<int64_t>{70};
    return request_with(make_press(specs[kind % specs.size()]), spans, 12);
  };
  std::mt19937_64 random(GENERATE(1, 2));
  const TemporaryFolder folder;
  Engine engine(tiny().model(), {.batch_size = 5,
                                 .prefill_tokens_per_step = 200,
                                 .cache_limit = limit,
                                 .prefix_bytes = limit / 4,
                                 .prefix_folder = folder.path(),
                                 .prefill_slice_seconds = 0});
  std::vector<size_t> kinds;
  std::map<RequestId, Answer> answers;
  int64_t most_bytes = 0;
  const auto arrive = [&] { engine.submit(request(kinds.emplace_back(random() % 12))); };
  while (kinds.size() < 20 || !engine.is_idle()) {
    if (engine.is_idle()) arrive();
    engine.step([&](Event event) {
      if (kinds.size() < 20 && random() % 5 == 0) arrive();
      if (random() % 25 == 0) engine.cancel(static_cast<RequestId>(kinds.size() - 1 - random() % 2));
      most_bytes = std::max(most_bytes, engine.stats().cache_bytes);
      if (auto* const done = std::get_if<Event::Finished>(&event.what))
        answers.emplace(event.request, std::move(done->answer));
    });
  }
  REQUIRE(answers.size() == kinds.size());
  CHECK((most_bytes > 0 && most_bytes <= limit));
  Engine alone(tiny().model());
  for (const auto& [id, answer] : answers) {
    if (!answer.cancelled) check_same_answer(answer, answer_from(alone, request(kinds[id])));
  }
}

TEST_CASE("a prompt's log-probabilities are those of one plain pass") {
  GenerationRequest request = request_with({}, {70, 20}, 1);
  const std::vector<TokenId> prompt = joined(joined(random_tokens(70, 70), random_tokens(20, 20)), request.question);
  std::vector<at::Tensor> pieces;
  request.on_prompt = [&](const at::Tensor& logprobs) { pieces.push_back(logprobs); };
  Engine engine(tiny().model(), {.prefill_chunk = 50});
  answer_from(engine, request_with({}, {70, 20}, 1));
  answer_from(engine, std::move(request));
  CHECK(max_difference(at::cat(pieces), all_logits(tiny().model(), prompt).log_softmax(1)) < 1e-3);
  for (const at::Tensor& piece : pieces) CHECK(piece.size(0) <= 32);  // Each row has the whole vocabulary.
}
