#include <regex>

#include "sweep/sweep_runs.hpp"
#include "sweep/tasks.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// The first generated context, which a chat template gives away in its error.
std::string generated_context(const Words& flags) {
  const Sweep sweep;
  const std::string chat = sweep.file(
      "chat.jinja",
      "{% set text = messages[0].content %}{% if text | length > 900 %}{{ raise_exception(text | replace('\\n', '|')) "
      "}}{% endif %}{{ text }}");
  return run_program(sweep.command(flags + Words{"--chat-template", chat, "--samples", "1"})).err;
}

std::set<std::string> distinct_matches(const std::string& text, const std::string& pattern) {
  const std::regex regex(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), regex, 1), std::sregex_token_iterator()};
}

}  // namespace

TEST_CASE("generated tasks hide their facts among others of the same kind") {
  const Words length{"--context-tokens", "4000"};
  const std::string needle = generated_context(length + Words{"--task", "needle", "--distractors", "40"});
  CHECK(distinct_matches(needle, R"(secret number for ([a-z-]+) is \d{6}\.)").size() == 41);
  CHECK(distinct_matches(needle, R"( is (\d{6})\.)").size() == 41);
  const std::string values = generated_context(length + Words{"--task", "multi_value"});
  CHECK(distinct_matches(values, R"(One secret number for ([a-z]+))").size() == 3);
  const std::string chains = generated_context(length + Words{"--task", "variable_tracking"});
  CHECK(distinct_matches(chains, R"(VAR ([a-z]+) =)").size() == 12);
  CHECK(distinct_matches(chains, R"(= (\d{6}))").size() == 3);
}

TEST_CASE("each question about a dense text has one answer there, right after its prefix") {
  const std::vector<kvpress::detail::Sample> samples = kvpress::detail::generate_samples(
      tiny(), "dense", {.context_tokens = tiny().model().info()->max_positions, .count = 32, .seed = 3});
  std::set<std::string> questions;
  for (const kvpress::detail::Sample& sample : samples) {
    CAPTURE(sample.question, sample.answer_prefix);
    const std::string& text = *sample.context;
    const size_t place = text.find(sample.answer_prefix);
    REQUIRE((place != text.npos && place == text.rfind(sample.answer_prefix)));
    CHECK(text.find(sample.answers.at(0), place) - place - sample.answer_prefix.size() <= 1);
    questions.insert(sample.question);
  }
  CHECK(questions.size() == 32);
}

TEST_CASE("the needles that a sweep gains reach both ends of the context") {
  const std::string side = GENERATE("0", "1");
  const Sweep sweep;
  const std::string chat = sweep.file("chat.jinja", "{% set side = " + side + R"( %}{% set text = messages[0].content %}
{% if text | length > 400 and 5 * (text.split('The secret number')[side] | length) < 2 * (text | length) %}
{{ raise_exception('near an end') }}{% endif %}{{ text }})");
  const Words flags{"--task",           "needle", "--context-tokens", "800", "--distractors", "0",
                    "--max-new-tokens", "1",      "--chat-template",  chat,  "--samples"};
  sweep.run(flags + Words{"1"});
  sweep.refuses(flags + Words{"3"}, "near an end");
}

TEST_CASE("a haystack takes the place of the filler, whatever its line ends") {
  std::string text;
  for (int i = 0; i < 150; ++i) text += fmt::format("Note {} is short.{}", i, i % 5 == 4 ? "\n\n" : " ");
  const Sweep sweep;
  const auto flags = [&](const std::string& bytes, const char* tokens = "1200") {
    return Words{"--task", "needle", "--context-tokens", tokens, "--haystack", sweep.file("hay.txt", bytes)};
  };
  const std::string context = generated_context(flags(text));
  CHECK(std::regex_search(context, std::regex(R"(Note \d+ is short\.\|\|Note)")));
  const std::regex known(
      R"(^.*Remember them\.|Note \d+ is short\.|The secret number for \w+ is \d+\.|\[\[kvpress:question.*|[ |\n])");
  CHECK(std::regex_replace(context, known, "").empty());
  CHECK(distinct_matches(context, R"( is (\d{6})\.)").size() == 9);

  const Words one{"--samples", "1"};
  sweep.run(flags(text) + one);
  const json tokens = sweep.results().at(0)["context_tokens"];
  CHECK((tokens > 1100 && tokens <= 1210));
  sweep.run(flags(std::regex_replace(text, std::regex("\n"), "\r\n")) + one);
  sweep.refuses(flags("So. " + text) + one, "the samples are not the same");
  sweep.refuses(flags(text, "4000"), "the haystack is too short");
  sweep.refuses(flags(" \n"), "has no text");
  sweep.refuses({"--data", "rows.jsonl", "--haystack", "hay.txt"}, "do not go with --data");
}
