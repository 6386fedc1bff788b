#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

// The tiny Phi-3's short range ends after 1,024 tokens. The reference is a prompt that is fed whole, in one pass.
namespace {

constexpr int64_t short_range = 1024;
const GenerateOptions few_tokens{.max_new_tokens = 4, .ignore_stop_tokens = true};

/// Checks each of the answer's log-probabilities against one pass over all the tokens before it.
void check_as_one_pass(const Generation& answer, std::vector<TokenId> tokens) {
  const Model& model = tiny("phi3").model();
  REQUIRE(answer.tokens.size() == 4);
  for (size_t i = 0; i < answer.tokens.size(); ++i) {
    Session session(model.info());
    const at::Tensor logprobs = model.forward(session, tokens, Phase::context)[0].log_softmax(0);
    CAPTURE(i, tokens.size());
    CHECK(std::abs(answer.logprobs[i] - logprobs[answer.tokens[i]].item<float>()) < 2e-3);
    tokens.push_back(answer.tokens[i]);
  }
}

/// Digits are a token each.
std::string digits(int64_t count) {
  std::string text;
  for (const TokenId token : random_tokens(count, count)) text += static_cast<char>('0' + token % 10);
  return text;
}

std::vector<TokenId> tokens_of_chat(const std::vector<Message>& messages) {
  return tiny("phi3").tokenizer().encode(tiny("phi3").chat().render(messages));
}

}  // namespace

TEST_CASE("LongRoPE's range is that of the whole sequence, wherever its spans end and its answer begins") {
  const Model& model = tiny("phi3").model();
  Engine engine(model, {.prefill_chunk = 200, .cache_limit = 1 << 30});
  const std::vector<TokenId> all = random_tokens(1100);
  // Each finds the prefixes of those before it, which it may use only in its own range.
  for (const int64_t length :
       {int64_t{900}, int64_t{1100}, short_range - 1, short_range, short_range + 1, int64_t{900}}) {
    const std::vector<TokenId> prompt(all.begin(), all.begin() + length);
    engine.submit({.session = Session(model.info()),
                   .question = {prompt.begin() + 800, prompt.end()},
                   .options = few_tokens,
                   .context = {{{all.begin(), all.begin() + 30}, true}, {{all.begin() + 30, all.begin() + 800}}}});
    std::vector<Event> events;
    while (!engine.is_idle()) events = engine.step();
    check_as_one_pass(std::get<Event::Finished>(events.back().what).answer, prompt);
  }
}

TEST_CASE("a second prefill that outgrows LongRoPE's short range computes the first again") {
  const Model& model = tiny("phi3").model();
  const std::vector<TokenId> tokens = random_tokens(1100);
  Session session(model.info());
  model.prefill(session, std::span(tokens).first(600), {.protect = true});
  model.prefill(session, std::span(tokens).subspan(600, 499));
  check_as_one_pass(generate(model, {std::move(session), {tokens.back()}, few_tokens}), tokens);
}

TEST_CASE("a context in LongRoPE's short range is computed again for what takes it beyond, also after saving") {
  const Pipeline& pipeline = tiny("phi3");
  const TemporaryFolder folder;
  const std::string document = digits(900);
  const auto prompt = [&](const std::string& rest) { return tokens_of_chat({{"user", document + rest}}); };
  pipeline.compress(document).save(folder / "context");
  Context context = pipeline.load_context(folder / "context");
  const int64_t free_tokens = short_range - std::ssize(prompt(""));
  for (const int64_t length : {free_tokens + 50, free_tokens - 1, int64_t{5}})
    check_as_one_pass(pipeline.answer(context, digits(length), {few_tokens}), prompt(digits(length)));

  Conversation chat = Conversation::from_context(pipeline, context);
  chat.add_documents({{digits(200)}});
  check_as_one_pass(chat.say("7", {few_tokens}), prompt(digits(200) + "7"));
  pipeline.add_documents(context, {{digits(200)}});
  CHECK(context.tokens() == std::ssize(pipeline.context_tokens(document)) + 200);
  check_as_one_pass(pipeline.answer(context, "7", {few_tokens}), prompt(digits(200) + "7"));
}

TEST_CASE("a chat that outgrows LongRoPE's short range is computed again") {
  Conversation chat(tiny("phi3"), {}, {}, {{"user", digits(500)}, {"assistant", digits(400)}});
  for (const int64_t length : {10, 200, 20}) {
    std::vector<Message> messages = chat.messages();
    messages.push_back({"user", digits(length)});
    check_as_one_pass(chat.say(digits(length), {few_tokens}), tokens_of_chat(messages));
  }
}

TEST_CASE("an answer that outgrows LongRoPE's short range keeps to its press and its limit") {
  const Pipeline& pipeline = tiny("phi3");
  const int64_t limit = pipeline.compress(digits(400)).session.stats().bytes;
  const Context context =
      pipeline.compress(digits(980), make_press("knorm(budget=60)"),
                        {.session = {.cache_limit = limit}, .question_tokens = 20, .answer_tokens = 60});
  const Answer answer = pipeline.answer(context, "7", {{.max_new_tokens = 60, .ignore_stop_tokens = true}});
  CHECK(answer.tokens.size() == 60);
  CHECK(answer.session.tokens_seen() > short_range);
  CHECK(answer.session.stats().entries_per_head() < 150);
  CHECK(answer.session.stats().peak_bytes <= limit);
}
