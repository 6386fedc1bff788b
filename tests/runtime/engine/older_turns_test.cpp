#include <random>

#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// After a protected opening.
GenerationRequest chat_with(const std::string& spec, std::span<const int64_t> turns, const SessionOptions& options = {},
                            const std::string& family = "qwen3") {
  GenerationRequest request{Session(tiny(family).model().info(), make_press(spec), options),
                            random_tokens(5, 1),
                            {.max_new_tokens = 3, .ignore_stop_tokens = true}};
  request.session.expect_chat();
  request.context.push_back({random_tokens(6), /*protect=*/true});
  for (const int64_t tokens : turns) request.context.push_back({random_tokens(tokens, request.context.size())});
  return request;
}

int64_t bytes_of_a_token() { return tiny().model().info()->token_bytes(); }

bool has_warning(const Session& session, std::string_view words) {
  return std::ranges::any_of(session.warnings(), [&](const std::string& own) { return own.find(words) != own.npos; });
}

}  // namespace

TEST_CASE("auto compresses short turns together, and leaves the newest exact") {
  const std::vector<int64_t> turns(40, 25);
  Engine engine(tiny().model());
  const Session session = answer_from(engine, chat_with("auto(shrink=16)", turns)).session;
  const CacheStats stats = session.stats();
  CHECK(stats.uncompressed_bytes > 5 * stats.bytes);
  // Nor do the chat's older prefixes hold the turns that were exact in them.
  CHECK(engine.stats().prefix_bytes < 2 * stats.bytes);
  CHECK(session.warnings().empty());
  for (const Choice& choice : session.choices()) CHECK((choice.tokens >= 75 && choice.shrink() >= 16));
  for (const auto& layer : session.kept()) {
    for (const std::vector<int32_t>& head : layer)
      CHECK(std::vector(head.end() - 32, head.end()) == span_of(981, 1013));
  }
}

TEST_CASE("a chat under auto stays within its limit, and a hit equals a miss") {
  const uint64_t seed = GENERATE(range(0, 5));
  std::mt19937_64 random(seed);
  const std::string spec =
      std::array{"auto(shrink=2)", "auto(max_kl=0.5)", "auto(shrink=4)", "auto(shrink=8)", "auto(max_kl=1e-6)"}[seed];
  const std::string family = seed == 2 ? "gemma3_text" : "qwen3";
  const Model& model = tiny(family).model();
  const int64_t limit = static_cast<int64_t>(200 + random() % 100) * model.info()->token_bytes();
  const SessionOptions options{.cache_type = seed == 3 ? std::optional(RowType::int4) : std::nullopt,
                               .cache_limit = limit};
  CAPTURE(seed, limit);
  Engine warm(model, {.cache_limit = limit});
  std::vector<int64_t> turns;
  std::optional<Answer> hit;
  for (int64_t tokens = 0; tokens < 900; tokens += turns.back()) {
    turns.push_back(static_cast<int64_t>(1 + random() % (random() % 6 == 0 ? 300 : 30)));
    hit = answer_from(warm, chat_with(spec, turns, options, family));
    REQUIRE(hit->cached_tokens == (tokens > 0 ? 6 + tokens : 0));
    REQUIRE((hit->tokens.size() == 3 && hit->session.stats().peak_bytes <= limit && warm.stats().cache_bytes <= limit));
  }
  Engine cold(model, {.cache_limit = limit, .prefix_bytes = 0});
  const Answer miss = answer_from(cold, chat_with(spec, turns, options, family));
  check_same_answer(hit.value(), miss);
  CHECK(hit.value().session.kept() == miss.session.kept());
  if (seed == 0) CHECK(has_warning(miss.session, "compress older turns further"));
}

TEST_CASE("a chat under auto has room for its newest message, however little its system prompt leaves") {
  const int64_t room = GENERATE(110, 150, 190, 250);
  const std::string text = read_text_file(source_dir() / "examples/data/handbook.txt");
  const std::string system = text.substr(0, GENERATE(0, 1500));
  const int64_t limit = (std::ssize(tiny().tokenizer().encode(system)) + room) * bytes_of_a_token();
  const CompressOptions options{.session = {.cache_limit = limit}, .system = system};
  const AnyPress press = make_press("auto(shrink=8)");
  const AnswerOptions briefly{{.max_new_tokens = 3}};
  const auto check_fits = [&](const Generation& reply) {
    REQUIRE(reply.session.stats().peak_bytes <= limit);
    REQUIRE(!reply.tokens.empty());
  };
  CAPTURE(room, system.size());
  const std::string first = text.substr(0, 400);
  check_fits(generate(tiny().model(), tiny().chat_request({{"user", first}}, press, options, briefly)));
  Conversation chat(tiny(), press, options);
  check_fits(chat.say(first, briefly));
  std::mt19937_64 random(room);
  for (int turn = 0; turn < 7; ++turn) check_fits(chat.say(text.substr(random() % 500, 1 + random() % 100), briefly));
}

TEST_CASE("turns that wait are compressed before a protected span shuts them in") {
  GenerationRequest request = chat_with("auto(shrink=16)", std::vector<int64_t>(20, 30));
  for (size_t span = 3; span < request.context.size(); span += 3) request.context[span].protect = true;
  Engine engine(tiny().model());
  const Session session = answer_from(engine, std::move(request)).session;
  REQUIRE(session.choices().size() == 6);
  for (const Choice& choice : session.choices()) CHECK(choice.tokens == 60);
}

TEST_CASE("auto leaves alone what is too short to gain, or has left a sliding window while it waited") {
  const Session chunked =
      prefilled(tiny("qwen3", at::kBFloat16).model(), make_press("auto(shrink=8)"), 20, {}, GENERATE(1, 2));
  CHECK((chunked.choices().empty() && has_warning(chunked, "this short")));
  Engine engine(tiny("mistral").model());
  const Session sliding = answer_from(engine, chat_with("auto", std::vector<int64_t>(5, 150), {}, "mistral")).session;
  for (const Choice& choice : sliding.choices()) CHECK(choice.tokens > 0);
}

TEST_CASE("when a chat's older turns can get no smaller, the oldest go, with a warning") {
  Engine engine(tiny().model());
  const std::vector<int64_t> turns(20, 60);
  const int64_t limit = 112 * bytes_of_a_token();  // Blocks get about 10 of these.
  const Session session = answer_from(engine, chat_with("auto(shrink=8)", turns, {.cache_limit = limit})).session;
  CHECK(session.stats().peak_bytes <= limit);
  CHECK(has_warning(session, "drop the oldest turns"));
  const std::vector<int32_t> kept = session.kept().at(0).at(0);
  CHECK((kept.at(5) == 5 && kept.at(6) > 60));
  CHECK(kept.at(6) < 1100);  // Not all have gone.
}

TEST_CASE("a chat whose turns wait is saved whole, and goes on as it would have") {
  const SessionOptions options{.cache_limit = 250 * bytes_of_a_token()};
  const TemporaryFolder folder;
  std::vector<int64_t> turns(45, 10);
  Engine first(tiny().model(), {.prefix_folder = folder.path()});
  answer_from(first, chat_with("auto(shrink=4)", turns, options));
  first.save_prefixes();
  turns.resize(70, 10);
  Engine second(tiny().model(), {.prefix_folder = folder.path()});
  const Answer loaded = answer_from(second, chat_with("auto(shrink=4)", turns, options));
  CHECK(loaded.cached_tokens == 456);
  check_same_answer(loaded, answer_from(first, chat_with("auto(shrink=4)", turns, options)));
}

TEST_CASE("a document that is broken off keeps its finished chunks, and a retry gives what one try would") {
  const AnyPress press = make_press(GENERATE("auto(shrink=8)", "auto(max_kl=0.5)", "kvzip(compression_ratio=0.5)"));
  const int64_t limit = GENERATE(0, 1 << 30);
  CAPTURE(press.spec(), limit);
  const EngineOptions options{.prefill_chunk = 100, .prefill_tokens_per_step = 100, .cache_limit = limit};
  Engine engine(tiny().model(), options);
  Transcript transcript;
  const RequestId left = engine.submit(request_with(press, {400}, 3));
  transcript.step(engine);
  engine.cancel(left);
  CHECK(transcript.drain(engine).answers.at(left).cancelled);

  GenerationRequest failing = request_with(press, {400}, 3);
  failing.progress = [](double done) {
    if (done > 0.8) throw Error("in the last chunk");
  };
  const RequestId failed = engine.submit(std::move(failing));
  CHECK(transcript.drain(engine).errors.at(failed) == "in the last chunk");

  const Answer retried = answer_from(engine, request_with(press, {400}, 3));
  CHECK(retried.cached_tokens == 300);
  Engine other(tiny().model(), options);
  check_same_answer(retried, answer_from(other, request_with(press, {400}, 3)));
  CHECK(answer_from(engine, request_with(press, {400}, 3)).cached_tokens == 400);
}

TEST_CASE("a prefix that is fed ahead does not displace the one that was last answered") {
  const TemporaryFolder folder;
  Engine first(tiny().model(), {.prefix_folder = folder.path()});
  answer_from(first, request_with({}, {30, 20}, 1));
  answer_from(first, request_with({}, {30, 20, 10, 11}, 0));
  first.save_prefixes();
  Engine second(tiny().model(), {.prefix_folder = folder.path()});
  CHECK(answer_from(second, request_with({}, {30, 20}, 1)).cached_tokens == 50);
  CHECK(answer_from(second, request_with({}, {30, 20, 10, 11}, 1)).cached_tokens == 71);
}

TEST_CASE("the working memory of a fit counts as the cache's, and is less where the limit wants that") {
  const auto peak = [](int64_t limit_in_tokens) {
    const SessionOptions options{.cache_limit = limit_in_tokens * bytes_of_a_token()};
    return prefilled(tiny().model(), make_press("auto(shrink=16)"), 300, options).stats().peak_bytes /
           bytes_of_a_token();
  };
  CHECK(peak(0) > 600);
  CHECK(peak(600) <= 600);
  CHECK_THROWS_AS(peak(380), OverCacheLimit);
}
