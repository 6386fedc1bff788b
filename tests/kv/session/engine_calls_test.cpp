#include <kvpress/session/step.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("only the session's own folder includes its state") {
  int files = 0;
  for (const auto& file : std::filesystem::recursive_directory_iterator(source_dir() / "src")) {
    if (!file.is_regular_file() || file.path().parent_path().filename() == "session") continue;
    CAPTURE(file.path());
    const std::string text = read_bytes(file);
    CHECK((text.find("session/state.hpp") == text.npos && text.find("session/session_layer.hpp") == text.npos));
    ++files;
  }
  CHECK(files > 200);
}

TEST_CASE("an emptied session keeps its settings and warnings, and makes the same of the same tokens") {
  const Model& model = tiny().model();
  Session first(model.info(), make_press("random(budget=20)"), {.cache_type = RowType::int8, .seed = 7});
  const std::string plain_key = first.settings_key();
  first.expect_chat();
  first.warn("mind this");
  model.prefill(first, random_tokens(90));
  Session second = first.emptied();
  CHECK(second.tokens_seen() == 0);
  CHECK(second.bytes() == 0);
  CHECK(second.distinct_tokens().empty());
  CHECK(second.settings_key() == first.settings_key());
  CHECK(second.settings_key() != plain_key);
  CHECK(second.take_warnings() == std::vector<std::string>{"mind this"});
  CHECK(second.warnings().empty());
  model.prefill(second, random_tokens(90));
  CHECK(second.kept() == first.kept());
}

TEST_CASE("the key that prefix folders store stays as it is") {
  const Session session(tiny().model().info(), {},
                        {.cache_type = RowType::int4, .protected_tokens = 3, .seed = 5, .cache_limit = 900});
  CHECK(session.settings_key() == R"("none"  false int4 5 3 900)");
  const auto key_with = [](int64_t protected_tokens) {
    return Session(tiny().model().info(), make_press("knorm"), {.protected_tokens = protected_tokens}).settings_key();
  };
  CHECK(key_with(0).ends_with("KnormPressE false float32 0 0 0"));
  // The press once saw those tokens, so what it stored then must miss.
  CHECK(key_with(3).ends_with("KnormPressE false float32 0 span:3 0"));
}

TEST_CASE("a session goes on from a prefix under its own settings") {
  const Model& model = tiny().model();
  const Session prefix = prefilled(model, {}, 40);
  Session session(model.info(), {}, {.cache_limit = 4 * prefix.bytes()});
  session.go_on_from(prefix.fork());
  CHECK(session.kept() == prefix.kept());
  CHECK(session.affords(3 * prefix.bytes()));
  CHECK_FALSE(session.affords(3 * prefix.bytes() + 1));

  CHECK_THROWS_AS(Session(model.info(), {}, {.cache_limit = 1}).go_on_from(prefix.fork()), OverCacheLimit);
  CHECK_REFUSED(Session(model.info(), {}, {RowType::int8}).go_on_from(prefix.fork()), "cache type");
  CHECK_REFUSED(Session(tiny("llama").model().info()).go_on_from(prefix.fork()), "another model");
}

TEST_CASE("a grant hears what is shared, and a token that it refuses leaves the session usable") {
  const Model& model = tiny().model();
  const Session context = prefilled(model, {}, 40);
  Session session = context.fork();
  int64_t shared_bytes = 0;
  session.set_grant([&](int64_t /*total_bytes*/, std::span<const SharedBlock> blocks) {
    CHECK(blocks.front().identity == context.shared_blocks().front().identity);
    for (const SharedBlock& block : blocks) shared_bytes += block.bytes;
    return false;
  });
  CHECK_THROWS_AS(session.reserve_token(), OverCacheLimit);
  CHECK(shared_bytes % context.bytes() == 0);
  CHECK(shared_bytes > 0);
  session.set_grant({});
  CHECK_NOTHROW(session.reserve_token());
  CHECK(continued(model, session.fork(), 3).logprobs == continued(model, context.fork(), 3).logprobs);
}

TEST_CASE("a step remembers the ids that it is given") {
  const Model& model = tiny().model();
  Session session(model.info());
  model.prefill(session, std::vector<TokenId>{9, 4, 9});
  model.forward(session, std::vector<TokenId>{6}, Phase::question);
  CHECK(session.fork().distinct_tokens() == std::vector<TokenId>{4, 6, 9});
  Step step(session, 2, Phase::question);
  CHECK_REFUSED(step.remember(std::vector<TokenId>{1}), "cannot remember 1 ids");
  CHECK_REFUSED(step.remember(std::vector<TokenId>{1, -1}), "-1 cannot be");
}
