#include "engine/answer_text.hpp"
#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// The text of an answer that is `reply`, with "|" at its end if it was stopped. It must not depend on the tokens.
std::string text_until(std::string_view reply, const std::vector<std::string>& stop, const ReplyForm& form = {}) {
  const Tokenizer& tokenizer = tiny().tokenizer();
  const auto text_of = [&](const std::vector<TokenId>& tokens) {
    kvpress::detail::AnswerText answer(tokenizer, stop, form);
    std::string text;
    for (const TokenId token : tokens) text += answer.push(token);
    text += answer.finish();
    return answer.has_stopped() ? text + "|" : text;
  };
  const std::vector<TokenId> whole = tokenizer.encode(reply);
  std::vector<TokenId> by_letter;
  for (const TokenId token : whole) {
    if (tokenizer.is_special(token)) by_letter.push_back(token);
    for (const char letter : tokenizer.decode({&token, 1})) by_letter.push_back(tokenizer.encode({&letter, 1}).at(0));
  }
  CHECK(text_of(whole) == text_of(by_letter));
  return text_of(whole);
}

}  // namespace

TEST_CASE("stop strings count in a reply's content alone, unless they have one of its tags") {
  const std::string thought = "\n<think>\nQ: hm\n\n</think>\n\n";
  CHECK(text_until(thought + "Yes. Q: more", {"Q:"}) == thought + "Yes. |");
  CHECK(text_until(thought + "Yes.\nNo.", {"\n", "think"}) == thought + "Yes.|");
  CHECK(text_until("Q: hm</think> A Q:", {"Q:"}, {.starts_as_thinking = true}) == "Q: hm</think> A |");
  CHECK(text_until("<think>Q: never done", {"Q:"}) == "<think>Q: never done");
  CHECK(text_until("Say <think> Q:", {"Q:"}) == "Say <think> |");
  CHECK(text_until(thought + "Yes.", {"\n</think>", "Q:"}) == "\n<think>\nQ: hm\n|");
  CHECK(text_until(thought, {"Q:"}, {.continues_text = true}) == "\n<think>\n|");

  const std::string call = "<tool_call>\n{\"name\": \"Q:\"}\n";
  const std::string calls = call + "</tool_call>\n" + call + "</tool_call>";
  CHECK(text_until(calls + "Done\nQ:", {"Q:", "\n"}, {.offers_tools = true}) == calls + "Done|");
  CHECK(text_until(calls, {"</tool_call>"}, {.offers_tools = true}) == call + "|");
  CHECK(text_until(calls, {"\n"}) == "<tool_call>|");
}

TEST_CASE("a stop string may spell a special token, or a part of one, which the text never shows") {
  const std::string reply = "One<|im_start|>user two<s>three";
  CHECK(text_until(reply, {"never"}) == "Oneuser twothree");
  for (const char* const stop : {"<|im_start|>", "<|im_", "start", "<|im_start|>user", "|>us"})
    CHECK(text_until(reply, {stop}) == "One|");
  CHECK(text_until(reply, {"two<s>"}) == "Oneuser |");
  CHECK(text_until(reply, {"<|im_start|>system", "<s>x"}) == "Oneuser twothree");
  CHECK(text_until(reply, {"wothr"}) == "Oneuser t|");
}
