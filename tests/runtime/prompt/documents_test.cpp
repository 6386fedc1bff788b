#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Whole sentences of the handbook, each part ending before a space.
std::string passage(size_t first, size_t size) {
  const std::string text = read_text_file(source_dir() / "examples/data/handbook.txt");
  const size_t begin = text.find(". ", first) + 1;
  return text.substr(begin, text.find(". ", begin + size) + 1 - begin);
}

const std::string house_rules = "Answer in one word, and never mention the cat.";
const AnswerOptions eight_tokens{.generate = {.max_new_tokens = 8, .ignore_stop_tokens = true}};

/// Most tiny models' templates take no system prompt. This one puts it into the first turn, and spaces before messages.
Pipeline with_system_prompts(const std::string& family) {
  if (family == "qwen3") return tiny();
  const TemporaryFolder folder;
  write_bytes(folder / "template", R"({{ bos_token }}{% for m in messages %}
{%- if m.role == 'system' %}[ASK] RULES: {{ m.content }} END.
{%- elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}
{%- else %}{{ '' if messages[0].role == 'system' and loop.index0 == 1 else '[ASK]' }} {{ m.content }} [SAY]
{%- endif %}{% endfor %})");
  return Pipeline::load(tiny_model(family), {.dtype = at::kFloat, .devices = {device()}}, {folder / "template"});
}

Generation from_transcript(const Pipeline& pipeline, const std::vector<Message>& messages) {
  return generate(pipeline.model(),
                  {Session(pipeline.model().info()), pipeline.tokenizer().encode(pipeline.chat().render(messages)),
                   eight_tokens.generate});
}

void check_like(const Generation& got, const Generation& expected) {
  REQUIRE(got.tokens == expected.tokens);
  CHECK(got.session.tokens_seen() == expected.session.tokens_seen());
  CHECK(max_difference(got.logprobs, expected.logprobs) < 1e-3);
}

bool starts_with_kept(const KeptTokens& longer, const KeptTokens& shorter) {
  for (size_t layer = 0; layer < longer.size(); ++layer) {
    for (size_t head = 0; head < longer[layer].size(); ++head) {
      if (std::ranges::mismatch(shorter[layer][head], longer[layer][head]).in1 != shorter[layer][head].end())
        return false;
    }
  }
  return true;
}

}  // namespace

TEST_CASE("documents, whenever they are added, read as one message after the system prompt") {
  const Pipeline pipeline = with_system_prompts(GENERATE("qwen3", "llama", "phi3", "gemma3_text"));
  const std::string system = GENERATE(as<std::string>(), "", house_rules);
  const std::string first = "First:" + passage(0, 300);
  const std::string second = passage(900, 200);
  std::vector<Message> messages{{"user", first + second + " Why?"}};
  if (!system.empty()) messages.insert(messages.begin(), {"system", system});
  const Generation expected = from_transcript(pipeline, messages);

  const Context together = pipeline.compress_documents({{""}, {first}, {second, true}}, {}, {.system = system});
  check_like(pipeline.answer(together, " Why?", eight_tokens), expected);

  const TemporaryFolder folder;
  Context growing = pipeline.compress("", {}, {.system = system});
  for (const std::string& document : {first, second}) {
    growing.save(folder / "context");
    growing = pipeline.load_context(folder / "context");
    pipeline.add_documents(growing, {{document}});
  }
  check_like(pipeline.answer(growing, " Why?", eight_tokens), expected);
  check_like(Conversation::from_context(pipeline, growing).say(" Why?", eight_tokens), expected);
  Conversation chat(pipeline, {}, {.system = system});
  chat.add_documents({{first}});
  chat.add_documents({{second}});
  check_like(chat.say(" Why?", eight_tokens), expected);
}

TEST_CASE("under every press the system prompt stays, and under a ratio so do earlier documents") {
  const int32_t system_tokens = static_cast<int32_t>(tiny().compress("", {}, {.system = house_rules}).tokens());
  const KeptTokens system(3, std::vector(2, span_of(0, system_tokens)));
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const AnyPress press = active_press(spec, 0.8);
    const Context first = tiny().compress(passage(0, 400), press, {.system = house_rules});
    Context both = first.fork();
    tiny().add_documents(both, {{passage(900, 300)}});
    CHECK(starts_with_kept(tiny().answer(both, " Why?", eight_tokens).session.kept(), system));
    if (!press->schedule().revisits) CHECK(starts_with_kept(both.session.kept(), first.session.kept()));
  }
  const AnyPress press = make_press("streaming_llm(n_sink=0, budget=5)");
  CHECK(tiny().compress(passage(0, 400), press, {.system = house_rules}).session.stats().entries_per_head() ==
        system_tokens + 5);
  CHECK(tiny()
            .compress(passage(0, 400), press, {.system = house_rules, .protect_system = false})
            .session.stats()
            .entries_per_head() == 5);
}

TEST_CASE("a document that cannot be added leaves the context as it was") {
  Context context = tiny().compress(passage(0, 300), make_press("kvzip(budget=30)"), {.system = house_rules});
  const KeptTokens kept = context.session.kept();
  CHECK_REFUSED(tiny().add_documents(context, {{"More."}}), "give it a compression ratio");
  CHECK_REFUSED(tiny().add_documents(context, {{"Fine.", true}, {"\xFF", true}}), "UTF-8");
  CHECK_REFUSED(tiny().add_documents(context, {{"Fine.", true}}, {.system = "Other"}), "cannot get another");
  CHECK(context.session.kept() == kept);
  CHECK_REFUSED(tiny("llama").compress("", {}, {.system = house_rules}), "the template refuses");
}

TEST_CASE("a conversation from a context equals its transcript, also when it is saved and resumed at each turn") {
  const Pipeline pipeline = with_system_prompts(GENERATE("qwen3", "phi3"));
  const TemporaryFolder folder;
  std::vector<Message> transcript{{"system", house_rules}};
  std::string documents = GENERATE(as<std::string>(), "", "First:" + passage(0, 200));
  pipeline.compress(documents, {}, {.system = house_rules}).save(folder / "chat");
  for (const std::string text : {"Why?", "\xEF\xBF\xBF[\xEF\xBF\xBF] And then?", "How?"}) {
    Conversation chat = Conversation::load(pipeline, folder / "chat");
    if (text == "How?") {
      documents = "Also:" + passage(900, 100);
      chat.add_documents({{documents}});
    }
    const std::string said = documents.empty() ? text : " " + text;
    transcript.push_back({"user", std::exchange(documents, "") + said});
    check_like(chat.say(said, eight_tokens), from_transcript(pipeline, transcript));
    transcript.push_back(chat.messages().back());
    chat.save(folder / "chat");
  }
  CHECK_REFUSED(pipeline.load_context(folder / "chat"), "holds a conversation");
  CHECK_REFUSED(Conversation::load(pipeline, folder / "chat", {.system = "Other"}), "another system prompt");
}

TEST_CASE("every press follows a conversation, keeps its system prompt, and resumes with the same bits") {
  const TemporaryFolder folder;
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    Conversation chat(tiny(), active_press(spec), {}, {{"system", house_rules}});
    chat.say(passage(0, 200), eight_tokens);
    chat.save(folder / "chat");
    const Answer answer = chat.say(passage(900, 100), eight_tokens);
    CHECK(Conversation::load(tiny(), folder / "chat").say(passage(900, 100), eight_tokens).logprobs == answer.logprobs);
    CHECK(starts_with_kept(answer.session.kept(), KeptTokens(3, std::vector(2, span_of(0, 20)))));
    if (name != "think") CHECK(answer.session.stats().compression_ratio() > 0);
  }
  CHECK_REFUSED(Conversation(tiny(), make_press("kvzip(budget=50)")), "cannot evict from an earlier one");
}

TEST_CASE("a reply sees its own question whole, and an engine gives the conversation's answers from its store") {
  const AnyPress press = make_press("compactor", Budget::ratio(0.75));
  Conversation chat(tiny(), press, {.system = house_rules});
  Engine engine(tiny().model(), {.prefill_chunk = 0});
  int64_t cached_before = -1;
  for (const std::string& text : {passage(0, 1500), passage(2000, 80), passage(3000, 80)}) {
    std::vector<Message> messages = chat.messages();
    messages.push_back({"user", text});
    engine.submit(tiny().chat_request(messages, press, {}, eight_tokens));
    std::vector<Event> events;
    while (!engine.is_idle()) events = engine.step();
    const Answer& served = std::get<Event::Finished>(events.back().what).answer;
    CHECK(served.cached_tokens > std::exchange(cached_before, served.cached_tokens));

    const Answer answer = chat.say(text, eight_tokens);
    CHECK(answer.logprobs == served.logprobs);
    const auto end = static_cast<int32_t>(answer.session.tokens_seen());
    const auto exact = static_cast<int32_t>(std::min<size_t>(256, tiny().tokenizer().encode(text).size()));
    CHECK(std::ranges::includes(answer.session.kept()[1][0], span_of(end - 7 - exact, end)));
    CHECK(chat.session().stats().compression_ratio() > 0.65);
  }
}

TEST_CASE("a cancelled or failed reply costs the next turn no new prefill") {
  Conversation chat =
      Conversation::from_context(tiny(), tiny().compress(passage(0, 4000), make_press("knorm", Budget::ratio(0.5))));
  const int64_t context_bytes = chat.session().stats().shared_bytes;
  std::stop_source source;
  std::string shown;
  const auto show = [&](std::string_view piece) {
    shown += piece;
    if (shown.size() > 10) source.request_stop();
  };
  const Answer cancelled =
      chat.say(" Why?", {.generate = {.ignore_stop_tokens = true, .cancel = source.get_token()}, .on_text = show});
  CHECK((cancelled.cancelled && !cancelled.stopped && cancelled.tokens.size() < 20));
  CHECK(cancelled.text == shown);
  CHECK(chat.messages().back().content == shown);
  CHECK_THROWS_AS(chat.say("No.", {.on_text = [](std::string_view) { throw std::logic_error("gone"); }}),
                  std::logic_error);
  CHECK(chat.messages().size() == 2);
  CHECK(chat.say("How?", eight_tokens).session.stats().shared_bytes >= context_bytes);
  CHECK(chat.session().stats().shared_bytes >= context_bytes);
}

TEST_CASE("an answer ends before the first stop string, wherever it lies among the tokens") {
  const Context context = tiny().compress("");
  AnswerOptions options{.generate = {.max_new_tokens = 40, .temperature = 1, .ignore_stop_tokens = true}};
  const Answer whole = tiny().answer(context, "Go", options);
  std::vector<size_t> starts;
  for (size_t at = 0; at < whole.text.size(); ++at) {
    if ((whole.text[at] & 0xC0) != 0x80) starts.push_back(at);
  }
  std::mt19937_64 random(1);
  for (int round = 0; round < 25; ++round) {
    const size_t first = random() % (starts.size() - 9);
    const std::string stop = whole.text.substr(starts[first], starts[first + 1 + random() % 8] - starts[first]);
    std::string streamed;
    options.generate.stop = {whole.text.substr(0, starts[5]) + "never", stop};
    options.on_text = [&](std::string_view piece) { streamed += piece; };
    const Answer answer = tiny().answer(context, "Go", options);
    CHECK((answer.stopped && answer.text == whole.text.substr(0, whole.text.find(stop)) && streamed == answer.text));
  }
  options = {.generate = options.generate};
  options.generate.stop = {whole.text.substr(starts[starts.size() - 3]) + "never"};
  CHECK(tiny().answer(context, "Go", options).text == whole.text);
  CHECK_REFUSED(tiny().answer(context, "Go", {.generate = {.stop = {"a", ""}}}), "stop string 2");
}

TEST_CASE("the peak never passes a cache limit, under any press") {
  std::mt19937_64 random(1);
  for (const auto& [name, spec] : sample_specs()) {
    const AnyPress press = active_press(spec, 0.1);
    const RowType type = std::array{RowType::float32, RowType::int8}[random() % 2];
    const int64_t limit = (type == RowType::int8 ? 2 : 4) * static_cast<int64_t>(300'000 + random() % 50'000);
    CAPTURE(spec, limit);
    const CompressOptions options{.session = {.cache_type = type, .cache_limit = limit},
                                  .system = house_rules,
                                  .question_tokens = 20,
                                  .answer_tokens = 8};
    const auto compress = [&] {
      return tiny().compress_documents({{passage(0, 1200)}, {passage(2000, 900)}}, press, options);
    };
    try {
      const Answer answer = tiny().answer(compress(), " Why?", eight_tokens);
      CHECK(answer.tokens.size() == 8);
      CHECK(answer.session.stats().peak_bytes <= limit);
    } catch (const OverCacheLimit&) {
      // Only a press that takes a budget for the context can be made to fit.
      CHECK_FALSE(((press->target() || name == "prefill_decoding") && press->schedule().context));
    }
  }
}

TEST_CASE("a cache limit bounds a long chat and a long answer, and changes nothing that fits") {
  const CompressOptions options{.session = {.cache_limit = 1'500'000}};
  Conversation chat(tiny(), make_press("snapkv"), options);
  for (size_t turn = 0; turn < 12; ++turn) {
    const Answer answer = chat.say(passage(300 * turn, 200), eight_tokens);
    CHECK((answer.tokens.size() == 8 && answer.session.stats().peak_bytes <= 1'500'000));
  }
  CHECK(chat.session().stats().uncompressed_bytes > 3'000'000);
  CHECK(chat.session().stats().peak_bytes <= 1'500'000);

  const AnswerOptions long_answer{.generate = {.max_new_tokens = 600, .ignore_stop_tokens = true}};
  const Answer bounded = tiny().answer(
      tiny().compress("", make_press("decoding(knorm, compression_interval=50)"), options), "Go", long_answer);
  CHECK((bounded.tokens.size() == 600 && bounded.session.stats().peak_bytes <= 1'500'000));
  const Answer cut_off = tiny().answer(tiny().compress("", {}, options), "Go", long_answer);
  CHECK((cut_off.tokens.size() < 600 && cut_off.session.stats().peak_bytes <= 1'500'000));
  CHECK(cut_off.session.warnings() == std::vector<std::string>{"an answer is cut off at the cache limit"});

  const AnyPress press = make_press("snapkv", Budget::ratio(0.5));
  CHECK(tiny().compress(passage(0, 900), press, {.session = {.cache_limit = 1 << 30}}).session.kept() ==
        tiny().compress(passage(0, 900), press).session.kept());
  CHECK_THROWS_AS(tiny().compress(passage(0, 900), press, {.session = {.cache_limit = 1000}}), OverCacheLimit);
}

TEST_CASE("a limit keeps a budget that smaller chunks make fit, and counts sliding layers by their window") {
  const CompressOptions options{.session = {.cache_limit = 900'000}, .question_tokens = 10, .answer_tokens = 10};
  for (const std::string family : {"qwen3", "gemma3_text"}) {
    const Context context = tiny(family).compress(passage(0, 2500), make_press("keydiff(budget=100)"), options);
    CHECK(context.session.press().spec() == make_press("keydiff(budget=100)").spec());
    CHECK(context.session.warnings().empty());
  }
}

TEST_CASE("under key_rerotation a context may be longer than the model, with any limit or none") {
  const std::string text = passage(0, 4000) + passage(0, 4000);
  for (const int64_t limit : {0, 1 << 20, 1 << 30}) {
    CAPTURE(limit);
    const AnyPress press =
        make_press(limit == 0 ? "key_rerotation(streaming_llm, budget=200)" : "key_rerotation(streaming_llm)");
    const Context context =
        tiny().compress(text, press, {.session = {.cache_limit = limit}, .question_tokens = 20, .answer_tokens = 8});
    CHECK(context.tokens() > tiny().model().info()->max_positions);
    CHECK(tiny().answer(context, " Why?", eight_tokens).tokens.size() == 8);
  }
}

TEST_CASE("a chat stays within the bounds of presses that act while decoding") {
  const auto after_turns = [](const std::string& spec, const CompressOptions& options, const AnswerOptions& answer) {
    Conversation chat(tiny(), make_press(spec), options);
    for (size_t turn = 0; turn < 8; ++turn) CHECK(chat.say(passage(300 * turn, 50), answer).tokens.size() == 8);
    return chat.session().stats();
  };
  CHECK(after_turns("prefill_decoding(snapkv(budget=100), decoding(knorm))", {}, eight_tokens).entries_per_head() ==
        100);
  const CacheStats limited =
      after_turns("decoding(knorm, compression_interval=8)", {.session = {.cache_limit = 2'000'000}}, eight_tokens);
  CHECK((limited.peak_bytes <= 2'000'000 && limited.uncompressed_bytes > 2'000'000));
  AnswerOptions protecting = eight_tokens;
  protecting.generate.protect_prompt = true;
  CHECK(after_turns("decoding(knorm, target_size=32, compression_interval=2)", {}, protecting).compression_ratio() ==
        0);
}

TEST_CASE("a template that rewrites earlier turns costs neither the documents nor the system prompt") {
  const TemporaryFolder folder;
  const auto with_template = [&](const std::string& source) {
    write_bytes(folder / "template", source);
    return Pipeline::load(tiny_model("qwen3"), {.dtype = at::kFloat, .devices = {device()}}, {folder / "template"});
  };
  const std::string turns =
      "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
      "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
  // The switch stands for the passing of time.
  const Pipeline dated =
      with_template("{{ 'It is now 10 September.' if enable_thinking else 'It is 9 May.' }}\n" + turns);
  Conversation chat(dated, {});
  chat.add_documents({{passage(0, 100)}});
  for (const char* const text : {" Why?", "How?"}) {
    chat.save(folder / "chat");
    Conversation next_month = Conversation::load(dated, folder / "chat", {.enable_thinking = true});
    check_like(next_month.say(text, eight_tokens), chat.say(text, eight_tokens));
  }

  const Pipeline moving = with_template(R"({% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[ASK]
{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}[SAY]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %})");
  const AnyPress press = make_press("knorm", Budget::ratio(0.9));
  Conversation ruled(moving, press, {.system = house_rules});
  for (const char* const text : {"Why?", "How?", "Who?"}) ruled.say(text, eight_tokens);
  const auto rule_tokens = static_cast<int32_t>(moving.tokenizer().encode(house_rules).size());
  CHECK(starts_with_kept(ruled.session().kept(), KeptTokens(3, std::vector(2, span_of(0, rule_tokens)))));
  CHECK(ruled.session().warnings().empty());
  std::vector<Message> messages = ruled.messages();
  messages.pop_back();
  CHECK_THAT(moving.chat_request(messages, press).session.warnings().at(0),
             Catch::Matchers::ContainsSubstring("moves the system prompt"));
}

TEST_CASE("a turn that is cancelled while it is fed leaves no trace") {
  std::stop_source source;
  Conversation chat(tiny(), {}, {.progress = [&](double part) {
                      if (part > 0.5) source.request_stop();
                    }});
  const Answer answer = chat.say(passage(0, 500), {.generate = {.cancel = source.get_token()}});
  CHECK((answer.cancelled && answer.tokens.empty()));
  CHECK((chat.messages().empty() && chat.session().tokens_seen() == 0));
}

TEST_CASE("progress is reported while a press runs the model, and can end that") {
  const auto reports_under = [](const std::string& spec) {
    std::vector<double> parts;
    tiny().compress(passage(0, 500), make_press(spec), {.progress = [&](double part) { parts.push_back(part); }});
    CHECK((std::ranges::is_sorted(parts) && std::ranges::count(parts, 1.0) == 1 && parts.back() == 1));
    return parts.size();
  };
  const size_t of_prefill = reports_under("none");
  for (const char* const spec : {"kvzip(budget=20)", "attention_matching(knorm, budget=20)", "auto(shrink=4)"}) {
    CAPTURE(spec);
    CHECK(reports_under(spec) > of_prefill);
    size_t reports = 0;
    const auto break_off = [&](double part) {
      if (++reports == of_prefill && part < 1) throw std::domain_error("enough");
    };
    CHECK_THROWS_AS(tiny().compress(passage(0, 500), make_press(spec), {.progress = break_off}), std::domain_error);
  }
}
