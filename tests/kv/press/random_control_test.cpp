#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr int32_t prompt_tokens = 25;

/// After 20 tokens of context, 5 of a question and 39 generated ones, the last of which is compressed after. A
/// protected question is no step of the press, so then there is one more.
Session after_control(int64_t budget, uint64_t seed, int64_t protected_tokens = 0) {
  const AnyPress press =
      make_press("decoding(random_control(window_size=6, n_sink=2), compression_interval=4)", Budget::count(budget));
  const Model& model = tiny().model();
  return continued(model, prefilled(model, press, 20, {.protected_tokens = protected_tokens, .seed = seed}),
                   protected_tokens > 0 ? 41 : 40)
      .session;
}

}  // namespace

TEST_CASE("the random control keeps the prompt and its window, and the rest by the seed") {
  const int64_t protected_tokens = GENERATE(0, prompt_tokens);
  const Session session = after_control(40 - protected_tokens, 1, protected_tokens);
  const int32_t end = protected_tokens > 0 ? 65 : 64;
  std::set<std::vector<int32_t>> choices;
  for (const auto& layer : session.kept()) {
    for (const std::vector<int32_t>& head : layer) {
      CHECK(head.size() == 40);
      CHECK(std::ranges::includes(head, joined(span_of(0, prompt_tokens), span_of(end - 6, end))));
      choices.insert(head);
    }
  }
  CHECK(choices.size() == 6);
  CHECK(session.warnings().empty());
  CHECK(after_control(40 - protected_tokens, 1, protected_tokens).kept() == session.kept());
  CHECK(after_control(40 - protected_tokens, 2, protected_tokens).kept() != session.kept());
}

TEST_CASE("the random control warns when the prompt does not fit, and keeps its sinks and window") {
  const Session session = after_control(16, 1);
  CHECK_THAT(fmt::to_string(session.warnings()), Catch::Matchers::ContainsSubstring("evicts from the prompt too"));
  const std::vector<int32_t> head = session.kept()[0][0];
  CHECK(head.size() == 16);
  CHECK(std::ranges::includes(head, joined({0, 1}, span_of(58, 64))));
}
