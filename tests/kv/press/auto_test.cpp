#include <kvpress/session/contract.hpp>
#include <random>
#include <set>

#include "auto/exam.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::string handbook_start(size_t size) {
  return read_text_file(source_dir() / "examples/data/handbook.txt").substr(0, size);
}

/// Over the tokens of the answers that `whole` gives.
double mean_divergence(const Pipeline& pipeline, const Context& whole, const Context& compressed,
                       const std::vector<std::string>& questions) {
  double sum = 0;
  for (const std::string& question : questions) {
    const std::vector<TokenId> answer = pipeline.answer(whole, question, {{.max_new_tokens = 16}}).tokens;
    const auto logprobs = [&](const Context& context) {
      GenerationRequest request = pipeline.request(context.fork(), question);
      const std::vector<TokenId> tokens = joined(request.question, {answer.begin(), answer.end() - 1});
      const at::Tensor logits = pipeline.model().forward(request.session, tokens, Phase::question, Logits::all);
      return logits.slice(0, -std::ssize(answer)).log_softmax(1);
    };
    const at::Tensor reference = logprobs(whole);
    sum += (reference.exp() * (reference - logprobs(compressed))).sum(1).mean().item<double>();
  }
  return sum / static_cast<double>(questions.size());
}

}  // namespace

TEST_CASE("auto takes the bytes that it is given, and says what it did with them") {
  const uint64_t seed = GENERATE(range(0, 8));
  std::mt19937_64 random(seed);
  const std::string family = std::array{"llama", "qwen2", "qwen3", "phi3"}[seed % 4];
  const at::ScalarType type = seed < 4 ? at::kBFloat16 : at::kFloat;
  const auto tokens = static_cast<int64_t>(150 + random() % (seed == 2 ? 2000 : 200));
  const auto shrink = static_cast<double>(5 + random() % 12);
  const SessionOptions options{.cache_type = seed % 3 == 0 ? std::optional(RowType::int4) : std::nullopt};
  CAPTURE(family, type, tokens, shrink, options.cache_type);
  const Session session =
      prefilled(tiny(family, type).model(), make_press(fmt::format("auto(shrink={})", shrink)), tokens, options);
  const CacheStats stats = session.stats();
  REQUIRE(session.choices().size() == 1);
  const Choice& choice = session.choices().front();
  CHECK((choice.tokens == tokens && choice.uncompressed_bytes == stats.uncompressed_bytes));
  CHECK(choice.bytes == stats.bytes);
  CHECK(choice.shrink() >= shrink);
  CHECK((choice.shrink() < 1.05 * shrink || choice.kept == 1));
  CHECK_THAT(choice.kept, Catch::Matchers::WithinAbs(1 - stats.compression_ratio(), 1e-9));
  CHECK(choice.expected_kl > 0);
  CHECK(session.fork().stats().shared_bytes == stats.bytes);
}

TEST_CASE("auto warns if not even the bookkeeping fits") {
  const Session session = prefilled(tiny("qwen3", at::kBFloat16).model(), make_press("auto(shrink=64)"), 70);
  REQUIRE(session.warnings().size() == 1);
  CHECK_THAT(session.warnings().front(), Catch::Matchers::ContainsSubstring("too short to become 64 times smaller"));
  CHECK(session.choices().at(0).shrink() < 64);
  CHECK(session.choices().at(0).kept > 0.05);
}

TEST_CASE("auto keeps to a loss, and a higher one gives a smaller cache") {
  const Model& model = tiny().model();
  int64_t bytes = std::numeric_limits<int64_t>::max();
  for (const double max_kl : {1e-9, 0.02, 10.0}) {
    CAPTURE(max_kl);
    const Session session = prefilled(model, make_press(fmt::format("auto(max_kl={})", max_kl)), 300);
    CHECK(session.choices().at(0).expected_kl.value() <= max_kl);
    CHECK(session.stats().bytes < bytes);
    bytes = session.stats().bytes;
  }
}

TEST_CASE("auto leaves a text exact if nothing smaller is good enough, in a cache of any type") {
  const Model& model = tiny().model();
  const Session exact =
      prefilled(model, make_press("auto(max_kl=1e-9)"), 300, {GENERATE(RowType::float32, RowType::int2)});
  CHECK((exact.choices().at(0).kept == 1 && exact.choices().at(0).bytes == exact.stats().bytes));
  CHECK_THAT(exact.warnings().at(0), Catch::Matchers::ContainsSubstring("no smaller cache"));
  CHECK(max_difference(continued(model, exact.fork(), 4).logprobs,
                       continued(model, prefilled(model, {}, 300), 4).logprobs) < 1e-4);
}

TEST_CASE("a cache from auto is saved with its choices, and goes on as it would have") {
  const Model& model = tiny().model();
  const Session session =
      prefilled(model, make_press("auto(shrink=20)"), 200, {GENERATE(RowType::float32, RowType::int4)});
  const TemporaryFolder folder;
  session.save(folder / "cache");
  const Session loaded =
      Session::load(folder / "cache", model.info(), [](const auto& spec) { return make_press(spec); });
  CHECK((loaded.choices() == session.choices()));
  CHECK(loaded.stats().bytes == session.stats().bytes);
  CHECK(continued(model, loaded.fork(), 70).logprobs == continued(model, session.fork(), 70).logprobs);
}

TEST_CASE("auto takes each document alone, and leaves protected and short ones whole") {
  const std::vector<Document> documents{
      {handbook_start(600)}, {"Keep this.", true}, {"Too short."}, {handbook_start(900)}};
  const Context context = tiny().compress_documents(documents, make_press("auto(shrink=20)"), {.system = "Be brief."});
  const std::vector<Choice>& choices = context.session.choices();
  REQUIRE(choices.size() == 2);
  const CacheStats stats = context.session.stats();
  double entries = static_cast<double>(stats.tokens);
  for (const Choice& choice : choices) {
    CHECK(choice.shrink() >= 20);
    entries -= (1 - choice.kept) * static_cast<double>(choice.tokens);
  }
  CHECK_THAT(stats.entries_per_head(), Catch::Matchers::WithinAbs(entries, 1e-6));
  REQUIRE(context.session.warnings().size() == 1);
  CHECK_THAT(context.session.warnings().front(), Catch::Matchers::ContainsSubstring("under 64 tokens"));
}

TEST_CASE("auto spends nothing on what a sliding window has left behind") {
  for (const char* const family : {"mistral", "gemma3_text"}) {
    CAPTURE(family);
    const Model& model = tiny(family).model();
    const Session session = prefilled(model, make_press("auto(shrink=3)"), 400);
    const Session whole = prefilled(model, {}, 400);
    CHECK(session.choices().at(0).kept == 1);
    CHECK(session.kept() == whole.kept());
    CHECK(session.stats().bytes < whole.stats().bytes);
    CHECK(session.choices().at(0).expected_kl.value() < 0.01);
  }
}

TEST_CASE("under a tight limit, auto gets chunks that are long enough to compress") {
  const char* const spec = GENERATE("auto(shrink=20)", "auto(max_kl=10)");
  const RowType type = GENERATE(RowType::float32, RowType::int4);
  const int64_t limit_in_tokens = GENERATE(200, 250);
  CAPTURE(spec, type, limit_in_tokens);
  const int64_t limit = limit_in_tokens * prefilled(tiny().model(), {}, 1).stats().uncompressed_bytes;
  const Context context =
      tiny().compress(handbook_start(900), make_press(spec), {.session = {.cache_type = type, .cache_limit = limit}});
  const CacheStats stats = context.session.stats();
  REQUIRE(stats.tokens > limit_in_tokens);
  CHECK(stats.peak_bytes <= limit);
  int64_t compressed = 0;
  for (const Choice& choice : context.session.choices()) compressed += choice.tokens;
  CHECK(compressed == stats.tokens);
}

TEST_CASE("a module with a dense cache is refused entries whose biases it would not apply") {
  const char* const spec = GENERATE("auto(shrink=8)", "attention_matching(knorm, compression_ratio=0.5)");
  const RowType type = GENERATE(RowType::float32, RowType::int4);
  CAPTURE(spec, type);
  const Session session = prefilled(tiny().model(), make_press(spec), 200, {type});
  CHECK_REFUSED(session.dense(0), "only Step::attend() applies");
  CHECK_REFUSED(session.masked_key_indices(0), "only Step::attend() applies");
}

TEST_CASE("a model that gives no logits can have a size, but not a loss") {
  const auto compress = [](const char* spec) {
    const auto info = std::make_shared<const ModelInfo>(contract_model());
    const auto forward = [&](Step& step, const Pass& /*pass*/) {
      const auto heads = [&](int64_t count) { return at::randn({step.tokens(), count, info->head_dim}); };
      const at::Tensor projection = at::randn({info->hidden_size, info->query_heads * info->head_dim});
      for (int64_t layer = 0; layer < std::ssize(info->layers); ++layer) {
        step.attend(layer, {.queries = heads(info->query_heads),
                            .keys = heads(info->kv_heads),
                            .values = heads(info->kv_heads),
                            .output_projection = projection});
      }
    };
    Session session(info, make_press(spec));
    Step step(session, 200, Phase::context);
    forward(step, {});
    step.finish();
    session.finish_context(random_tokens(200), forward);
    return session.choices().at(0);
  };
  const Choice choice = compress("auto(shrink=8)");
  CHECK((choice.shrink() >= 8 && !choice.expected_kl));
  CHECK_REFUSED(compress("auto(max_kl=0.01)"), "Pass::logits");
}

TEST_CASE("a model with state of its own can tell which branch each row of a further pass goes on from") {
  const std::string spec = GENERATE("kvzip(budget=20)", "attention_matching(knorm, budget=20)", "auto(max_kl=0.1)");
  CAPTURE(spec);
  constexpr int64_t context_tokens = 200;
  const auto info = std::make_shared<const ModelInfo>(contract_model());
  const auto run = [&](Step& step) {
    const auto heads = [&](int64_t count) { return at::randn({step.tokens(), count, info->head_dim}); };
    const at::Tensor projection = at::randn({info->hidden_size, info->query_heads * info->head_dim});
    for (int64_t layer = 0; layer < std::ssize(info->layers); ++layer)
      step.attend(layer, {heads(info->query_heads), heads(info->kv_heads), heads(info->kv_heads), {}, projection});
  };
  Session session(info, make_press(spec));
  Step first(session, context_tokens, Phase::context);
  run(first);
  first.finish();

  std::map<int64_t, int64_t> next_position;  // Of each branch
  session.finish_context(random_tokens(context_tokens), [&](Step& step, const Pass& pass) {
    int64_t row = 0;
    for (const auto [index, tokens] : pass.branches) {
      const auto start = step.positions()[row].item<int64_t>();
      CHECK((start == context_tokens || start == next_position[index]));
      CHECK(step.positions().narrow(0, row, tokens).equal(at::arange(start, start + tokens)));
      next_position[index] = start + tokens;
      row += tokens;
    }
    CHECK(row == step.tokens());
    run(step);
    if (pass.logits != nullptr) *pass.logits = at::randn({std::ssize(pass.logit_rows), 50});
  });
  CHECK(!next_position.empty());
}

TEST_CASE("auto's exam asks for the values of records, each in another part of the text") {
  constexpr TokenId equals = 1;
  constexpr TokenId first_value = 100;
  const int64_t records = GENERATE(17, 40, 131);
  std::vector<TokenId> text;
  for (TokenId i = 0; i < records; ++i) text.insert(text.end(), {2, 3, 10 + i % 4, equals, first_value + i});
  std::set<TokenId> values_before;
  for (const std::vector<TokenId>& question : fitting::exam_questions({}, text, 8)) {
    CHECK(question.back() == equals);
    values_before.insert(question.front());
  }
  CHECK(values_before.size() == 8);
  CHECK(*values_before.rbegin() >= first_value + records * 3 / 4);
  for (size_t tokens = 1; tokens < 14; ++tokens)
    CHECK(fitting::exam_questions({}, std::span(text).first(tokens), 8).size() == 8);
}

TEST_CASE("auto refuses what it cannot mean") {
  CHECK_REFUSED(make_press("auto(shrink=8, max_kl=0.01)"), "not both");
  CHECK_REFUSED(make_press("auto(shrink=0.5)"), "shrink");
  CHECK_REFUSED(make_press("auto(max_kl=0)"), "max_kl");
  CHECK_REFUSED(make_press("auto", Budget::ratio(0.5)), "auto(shrink=8)");
}

TEST_CASE("on real text, fitting loses less than eviction, and auto less again in half the bytes") {
  if (is_pretend_gpu()) SKIP("A real model takes too long on the pretend GPU.");
  const Pipeline pipeline = Pipeline::load(real_model_folder(), {.devices = {device()}});
  const std::string document = handbook_start(2100);
  const std::vector<std::string> questions{"\n\nHow high is the hill?", "\n\nWhat is the cat called?",
                                           "\n\nHow far away is the mainland?", "\n\nWhat does the stove burn?",
                                           "\n\nDescribe the house."};
  const Context whole = pipeline.compress(document);
  const auto loss = [&](const char* spec) {
    return mean_divergence(pipeline, whole, pipeline.compress(document, make_press(spec)), questions);
  };
  const double fitted = loss("attention_matching(kvzip, compression_ratio=0.75)");
  CHECK(fitted < 0.7 * loss("kvzip(compression_ratio=0.75)"));
  // Here many heads are left with little but their sinks.
  CHECK(loss("attention_matching(kvzip, compression_ratio=0.92)") < loss("kvzip(compression_ratio=0.92)"));
  CHECK(loss("auto(shrink=8)") < std::min(fitted, 0.008));
}

TEST_CASE("on real text, auto loses no token that the model would copy") {
  if (is_pretend_gpu()) SKIP("A real model takes too long on the pretend GPU.");
  const Pipeline pipeline = Pipeline::load(real_model_folder(), {.devices = {device()}});
  const std::string document = handbook_start(2100);
  const Context whole = pipeline.compress(document);
  const Context small = pipeline.compress(document, make_press("auto(shrink=20)"));
  for (size_t first = 0; first < document.size(); first += 300) {
    const std::vector<TokenId> passage = pipeline.tokenizer().encode(document.substr(first, 400));
    const auto chances = [&](const Context& context) {
      GenerationRequest request = pipeline.request(context.fork(), "\n\nCopy a part of the text.");
      const std::vector<TokenId> tokens = joined(request.question, {passage.begin(), passage.end() - 1});
      const at::Tensor logits = pipeline.model().forward(request.session, tokens, Phase::question, Logits::all);
      return logits.slice(0, -std::ssize(passage)).softmax(1).gather(1, at::tensor(passage, at::kLong).unsqueeze(1));
    };
    CAPTURE(first);
    CHECK(chances(small).masked_select(chances(whole) > 0.9).min().item<double>() > 0.2);
  }
}

TEST_CASE("on real text, a chunk under auto serves the tokens right after it, and questions at the document's end") {
  if (is_pretend_gpu()) SKIP("A real model takes too long on the pretend GPU.");
  const Pipeline pipeline = Pipeline::load(real_model_folder(), {.devices = {device()}});
  const std::string document = handbook_start(std::string::npos);
  const Context small = pipeline.compress(document, make_press("auto(shrink=20)"), {.prefill_chunk = 400});
  CHECK(small.session.choices().at(0).expected_kl.value() < 0.1);  // The exam is held right after the chunk.
  CHECK(mean_divergence(pipeline, pipeline.compress(document), small,
                        {"\n\nHow high is the hill?", "\n\nWhat is the cat called?", "\n\nDescribe the house."}) <
        0.03);
}
