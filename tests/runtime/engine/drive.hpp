#pragma once

#include "support/models.hpp"

namespace kvpress::test {

/// What an engine has said of each request.
struct Transcript {
  std::map<RequestId, std::vector<TokenId>> tokens;
  std::map<RequestId, std::string> texts;
  std::map<RequestId, Answer> answers;
  std::map<RequestId, std::string> errors;

  void step(Engine& engine) {
    for (Event& event : engine.step()) {
      REQUIRE((!answers.contains(event.request) && !errors.contains(event.request)));
      texts[event.request] += event.text;
      if (const auto* const token = std::get_if<Event::Token>(&event.what)) tokens[event.request].push_back(token->id);
      if (const auto* const failed = std::get_if<Event::Failed>(&event.what)) errors[event.request] = failed->message;
      if (auto* const finished = std::get_if<Event::Finished>(&event.what)) {
        REQUIRE(finished->answer.tokens == tokens[event.request]);
        REQUIRE(finished->answer.text == texts[event.request]);
        answers.emplace(event.request, std::move(finished->answer));
      }
    }
  }

  Transcript& drain(Engine& engine) {
    while (!engine.is_idle()) step(engine);
    return *this;
  }
};

inline Answer answer_from(Engine& engine, GenerationRequest request) {
  const RequestId id = engine.submit(std::move(request));
  Transcript transcript;
  transcript.drain(engine);
  if (!transcript.errors.empty()) FAIL(transcript.errors.begin()->second);
  return std::move(transcript.answers.at(id));
}

/// Spans of random tokens under a new session. Equal lengths give equal spans.
inline GenerationRequest request_with(const AnyPress& press, const std::vector<int64_t>& spans, int64_t new_tokens,
                                      const SessionOptions& options = {}) {
  GenerationRequest request{Session(tiny().model().info(), press, options),
                            random_tokens(5, 1),
                            {.max_new_tokens = new_tokens, .ignore_stop_tokens = true}};
  for (const int64_t length : spans) request.context.push_back({random_tokens(length, length)});
  return request;
}

inline void check_same_answer(const Generation& got, const Generation& expected) {
  REQUIRE(got.tokens == expected.tokens);
  // A GPU's products depend on the batch in their last bits.
  if (device().is_cpu()) CHECK(got.logprobs == expected.logprobs);
}

}  // namespace kvpress::test
