#include "support/models.hpp"
#include "support/program.hpp"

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

TEST_CASE("under a decoding press, a sequence is computed again until the press has evicted") {
  const Model& model = tiny("phi3").model();
  const std::vector<TokenId> prompt = random_tokens(short_range - 1);
  const AnyPress idle = make_press("decoding(knorm, target_size=2048)");
  check_as_one_pass(generate(model, {Session(model.info(), idle), prompt, few_tokens}), prompt);

  const int64_t limit = tiny("phi3").compress(digits(600)).session.stats().bytes;
  for (const char* const spec : {"decoding(knorm, target_size=64, compression_interval=4)", "knorm(budget=64)"}) {
    Conversation chat(tiny("phi3"), make_press(spec), {.session = {.cache_limit = limit}});
    while (chat.session().tokens_seen() < short_range + 100)
      CHECK(chat.say(digits(80), {few_tokens}).tokens.size() == 4);
    CHECK(chat.session().warnings().empty());
  }
}

TEST_CASE("eval measures KL in LongRoPE's range of each token") {
  const TemporaryFolder folder;
  const int64_t free_tokens = short_range - std::ssize(tokens_of_chat({{"user", digits(900)}}));
  std::string rows;
  for (const int64_t length : {free_tokens + 20, free_tokens - 3})
    rows += json{{"context", digits(900)}, {"question", digits(length)}, {"answer", "x"}}.dump() + "\n";
  write_bytes(folder / "rows.jsonl", rows);
  output_of({"eval", "--model", tiny_model("phi3"), "--dtype", "float32", "--data", folder / "rows.jsonl",
             "--max-new-tokens", "8", "--press", "knorm", "--budget", "300", "--out", folder / "out"});
  // The same through an engine, a token at a time.
  for (const json& line : not_empty(read_json_lines(folder / "out/samples.jsonl"))) {
    if (line["spec"] == "uncompressed") continue;
    const std::string question = read_json_lines(folder / "rows.jsonl")[line["sample"].get<size_t>()]["question"];
    std::vector<TokenId> forced;
    std::array<std::vector<at::Tensor>, 2> logprobs;
    for (const size_t side : {0, 1}) {
      const AnyPress press = side == 0 ? AnyPress() : make_press("knorm(budget=300)");
      GenerationRequest request = tiny("phi3").request(tiny("phi3").compress(digits(900), press), question);
      request.options = {.max_new_tokens = side == 0 ? 8 : std::ssize(forced)};
      request.forced = forced;
      request.on_token = [&](TokenId /*token*/, const at::Tensor& own) { logprobs[side].push_back(own); };
      forced = generate(tiny("phi3").model(), std::move(request)).tokens;
    }
    const at::Tensor reference = at::stack(logprobs[0]);
    const auto kl = (reference.exp() * (reference - at::stack(logprobs[1]))).sum(1).mean().item<double>();
    CHECK(std::abs(line["kl"].get<double>() - kl) < 5e-3);
  }
}
