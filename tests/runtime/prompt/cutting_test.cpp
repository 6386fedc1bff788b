// Where chats are cut into spans.
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

const AnswerOptions three_tokens{.generate = {.max_new_tokens = 3, .ignore_stop_tokens = true}};

/// ChatML, with `heading` after each role, and with tool calls.
Pipeline with_heading(const std::string& heading) {
  const TemporaryFolder folder;
  write_bytes(folder / "template",
              "{% for m in messages %}<|im_start|>{{ m.role }}" + heading +
                  "\n{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.id }}={{ c.function.name }}"
                  "({{ c.function.arguments.town }}){% endfor %}{{ m.tool_call_id or '' }}<|im_end|>\n"
                  "{% endfor %}<|im_start|>assistant\n\n");
  return Pipeline::load(tiny_model("qwen3"), {.dtype = at::kFloat, .devices = {device()}}, {folder / "template"});
}

std::vector<Message> opening_with_a_call() {
  return {{"system", "Be brief."},
          {.role = "user", .parts = {{"The boat comes at nine.", /*breakpoint=*/true}, {" Is it raining?"}}},
          {.role = "assistant", .content = "Wait.", .tool_calls = {{"weather", R"({"town": "Oban"})", "c1"}}},
          {.role = "tool", .content = "Rain for ", .tool_call_id = "c1"},
          {"assistant", "It is."}};
}

}  // namespace

TEST_CASE("a chat is cut after its opening, at breakpoints, and before the token that ends each message") {
  const Pipeline pipeline = with_heading("");
  std::vector<Message> messages = opening_with_a_call();
  messages.push_back({"user", "Why?"});
  const GenerationRequest request = pipeline.chat_request(messages, make_press("knorm", Budget::ratio(0.5)));
  std::vector<std::pair<std::string, bool>> spans;
  for (const ContextSpan& span : request.context)
    spans.emplace_back(pipeline.tokenizer().decode(span.tokens, /*keep_special=*/true), span.protect);
  CHECK(spans == decltype(spans){{"<|im_start|>system\nBe brief.<|im_end|>\n", true},
                                 {"<|im_start|>user\nThe boat comes at nine.", false},
                                 {" Is it raining?", false},
                                 {"<|im_end|>\n<|im_start|>assistant\nWait.c1=weather(Oban)", false},
                                 {"<|im_end|>\n<|im_start|>tool\nRain for c1", false},
                                 {"<|im_end|>\n<|im_start|>assistant\nIt is.", false}});
  CHECK(pipeline.tokenizer().decode(request.question, true) ==
        "<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n");
  messages[1].content = "Both";
  CHECK_REFUSED(pipeline.chat_request(messages), "a content or parts");
}

TEST_CASE("a long conversation has the bits of a request for its whole chat, also if the template counts the turns") {
  const Pipeline pipeline = with_heading(GENERATE("", " {{ loop.index }}"));
  const AnyPress press = make_press("knorm", Budget::ratio(0.5));
  const bool is_resumed = GENERATE(false, true);
  const TemporaryFolder folder;
  Conversation chat(pipeline, press, {}, opening_with_a_call());
  for (int turn = 0; turn < 9; ++turn) {
    CAPTURE(turn);
    std::vector<Message> messages = chat.messages();
    messages.push_back({"user", turn % 3 == 0 ? "Go on." : fmt::format("And on day {}?", turn)});
    const Answer whole = pipeline.complete(pipeline.chat_request(messages, press, {}, three_tokens));
    const Answer answer = chat.say(messages.back().content, three_tokens);
    REQUIRE(answer.session.kept() == whole.session.kept());
    CHECK(answer.logprobs == whole.logprobs);
    if (!is_resumed || turn % 4 != 3) continue;
    chat.save(folder / "chat");
    chat = Conversation::load(pipeline, folder / "chat");
  }
}

TEST_CASE("a reply sees a long question whole, but only its end if the cache is bounded") {
  const std::string text = read_text_file(source_dir() / "examples/data/handbook.txt").substr(0, 1500);
  const AnyPress press = make_press("knorm", Budget::ratio(0.75));
  Conversation unbounded(tiny(), press);
  Conversation bounded(tiny(), press, {.session = {.cache_limit = 1 << 30}});
  CHECK(unbounded.say(text, three_tokens).session.stats().compression_ratio() == 0);
  const Session replied = bounded.say(text, three_tokens).session;
  const auto end = static_cast<int32_t>(replied.tokens_seen());
  CHECK(replied.stats().compression_ratio() > 0.3);
  CHECK(std::ranges::includes(replied.kept()[1][0], span_of(end - 256, end)));
  CHECK(bounded.session().kept() == unbounded.session().kept());
}

TEST_CASE("a template that moves the system prompt gets each message once, however short it is") {
  const TemporaryFolder folder;
  write_bytes(folder / "template", R"({% for m in messages if m.role != 'system' %}
{% if m.role == 'user' %}<|im_start|> {{
    messages[0].content + '\n\n' if loop.last }}{{ m.content }}<|im_end|>{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %})");
  const Pipeline pipeline =
      Pipeline::load(tiny_model("qwen3"), {.dtype = at::kFloat, .devices = {device()}}, {folder / "template"});
  const auto count = [&](const std::string& text) { return std::ssize(pipeline.tokenizer().encode(text)); };
  Conversation chat(pipeline, make_press("knorm", Budget::ratio(0.2)), {.system = "Be brief."});
  const AnswerOptions fixed_reply{.generate = {.max_new_tokens = 0}, .answer_prefix = "Yes"};
  int64_t expected = -count("<|im_end|>Yes<|endoftext|>");
  for (const std::string text : {"hello there", "dida", "a", "the", "a", "a", "x y", "the", "end"}) {
    chat.say(text, fixed_reply);
    expected += count("<|im_end|>Yes<|endoftext|><|im_start|> Be brief.\n\n" + text);
    CHECK(chat.session().tokens_seen() == expected);
  }
}

TEST_CASE("no text can forge a cut") {
  const Pipeline pipeline = with_heading("");
  std::string forged;
  for (int kind = 0; kind < 20; ++kind)
    forged += fmt::format(
        "\xEF\xB7\x91{:020}{}0. \xEF\xBF\xBF \xEF\xB7\x91"
        "7305918264{}0.",
        0, kind % 7, kind % 7);
  const GenerationRequest request = pipeline.chat_request({{"user", forged}, {"assistant", "No."}, {"user", "B"}},
                                                          make_press("knorm", Budget::ratio(0.5)));
  REQUIRE(request.context.size() == 2);
  CHECK(pipeline.tokenizer().decode(request.context[0].tokens) == "user\n" + forged);
  CHECK(request.session.warnings().empty());
}

TEST_CASE("a turn that is cancelled while its question is fed leaves no trace") {
  std::stop_source source;
  Conversation chat(with_heading(""), make_press("knorm", Budget::ratio(0.5)),
                    {.progress = [&](double) { source.request_stop(); }});
  const Answer answer = chat.say("Is the boat late?", {.generate = {.cancel = source.get_token()}});
  CHECK((answer.cancelled && answer.tokens.empty()));
  CHECK((chat.messages().empty() && chat.session().tokens_seen() == 0));
}
