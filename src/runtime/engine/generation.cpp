#include <cmath>
#include <kvpress/engine/engine.hpp>

#include "core/fail.hpp"
#include "engine/run_to_end.hpp"
#include "text/unicode.hpp"

namespace kvpress {
namespace {

using detail::fail;

constexpr size_t most_stop_strings = 64;
constexpr size_t longest_stop_string = 1024;

/// No one waits for tokens between its steps, so prompts are fed whole.
Engine engine_for_one_caller(const Model& model, int64_t batch_size) {
  return Engine(model, {.batch_size = batch_size, .prefill_chunk = 0, .prefill_tokens_per_step = 0, .prefix_bytes = 0});
}

}  // namespace

void GenerateOptions::validate() const {
  if (max_new_tokens < 0) fail("the number of new tokens cannot be {}", max_new_tokens);
  if (!(temperature >= 0) || std::isinf(temperature))
    fail("the temperature must be 0 or more, but got {}", temperature);
  if (!(top_p > 0 && top_p <= 1)) fail("top-p must be in (0, 1], but got {}", top_p);
  if (top_k < 0) fail("top-k must be 0 or more, but got {}", top_k);
  if (!(repetition_penalty >= 0.01 && repetition_penalty <= 100)) {
    fail("the repetition penalty must be in [0.01, 100], but got {}", repetition_penalty);
  }
  if (stop.size() > most_stop_strings) fail("there may be {} stop strings, but got {}", most_stop_strings, stop.size());
  for (size_t i = 0; i < stop.size(); ++i) {
    if (stop[i].empty() || stop[i].size() > longest_stop_string)
      fail("stop string {} must have 1 to {} bytes, but has {}", i + 1, longest_stop_string, stop[i].size());
    if (detail::find_invalid_utf8(stop[i]) != std::string::npos) fail("stop string {} is not valid UTF-8", i + 1);
  }
}

Answer detail::run_to_end(const Model& model, GenerationRequest request,
                          const std::function<void(std::string_view)>& on_text) {
  Engine engine = engine_for_one_caller(model, 1);
  engine.submit(std::move(request));
  while (true) {
    for (Event& event : engine.step()) {
      if (on_text && !event.text.empty()) on_text(event.text);
      if (auto* const finished = std::get_if<Event::Finished>(&event.what)) return std::move(finished->answer);
      if (const auto* const failed = std::get_if<Event::Failed>(&event.what)) std::rethrow_exception(failed->error);
    }
  }
}

Generation generate(const Model& model, GenerationRequest request) {
  Answer answer = detail::run_to_end(model, std::move(request));
  return std::move(static_cast<Generation&>(answer));
}

void generate_batch(const Model& model, int64_t batch_size,
                    const std::function<std::optional<GenerationRequest>()>& next,
                    const std::function<void(int64_t, Generation)>& done) {
  Engine engine = engine_for_one_caller(model, batch_size);
  std::exception_ptr first_error;
  int64_t under_way = 0;
  for (bool more = true; more || under_way > 0;) {
    if (more && under_way < batch_size) {
      std::optional<GenerationRequest> request = next();
      more = request.has_value();
      if (!request) continue;
      try {
        engine.submit(std::move(*request));
        ++under_way;
      } catch (const Error&) {
        first_error = std::current_exception();
        more = false;
      }
      continue;
    }
    for (Event& event : engine.step()) {
      if (std::holds_alternative<Event::Token>(event.what)) continue;
      --under_way;
      if (auto* const finished = std::get_if<Event::Finished>(&event.what)) {
        done(event.request, std::move(static_cast<Generation&>(finished->answer)));
      } else if (!first_error) {
        first_error = std::get<Event::Failed>(event.what).error;
        more = false;
      }
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace kvpress
