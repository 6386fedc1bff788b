#include <kvpress/core/safetensors.hpp>
#include "cli/prototypes.hpp"

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::string document() { return read_text_file(source_dir() / "examples/data/handbook.txt").substr(0, 600); }

}  // namespace

TEST_CASE("an answer does not depend on the other questions, under every press") {
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec);
    const AnswerOptions options{.generate = {.max_new_tokens = 10}};
    const Context context = tiny().compress(document(), active_press(spec));
    tiny().answer(context, " Who?", options);
    CHECK(tiny().answer(context, " Why?", options).logprobs ==
          tiny().answer(tiny().compress(document(), active_press(spec)), " Why?", options).logprobs);
  }
}

TEST_CASE("streamed text adds up to the answer") {
  std::string streamed;
  const Answer answer = tiny().answer(tiny().compress(""), "Go",
                                      {.generate = {.max_new_tokens = 50, .temperature = 1},
                                       .on_text = [&](std::string_view piece) { streamed += piece; }});
  CHECK(streamed == answer.text);
  CHECK(streamed == tiny().tokenizer().decode(answer.tokens));
}

TEST_CASE("a conversation equals feeding its whole transcript, and a press bounds it") {
  const Pipeline& pipeline = tiny();
  const AnswerOptions options{.generate = {.max_new_tokens = 8}};
  Conversation plain(pipeline, {});
  for (const char* const text : {"Hello", "And then?", "Why?"}) {
    std::vector<Message> messages = plain.messages();
    messages.push_back({"user", text});
    const Generation afresh =
        generate(pipeline.model(), {Session(pipeline.model().info()),
                                    pipeline.tokenizer().encode(pipeline.chat().render(messages)), options.generate});
    CHECK(plain.say(text, options).tokens == afresh.tokens);
  }
  for (const char* const spec : {"snapkv(budget=100)", "decoding(adakv, target_size=90, compression_interval=10)"}) {
    Conversation pressed(pipeline, make_press(spec));
    for (int turn = 0; turn < 6; ++turn) pressed.say(document().substr(0, 200), options);
    CHECK(pressed.session().tokens_seen() > 600);
    CHECK(pressed.session().stats().entries_per_head() <= 100);
    CHECK_REFUSED(pressed.say("\xFF", options), "UTF-8");
    CHECK(pressed.messages().size() == 12);
  }
}

TEST_CASE("prototypes are distributions over distance that the press can use") {
  const std::vector<std::string> texts{document()};
  const Profile profile = build_profile(tiny(), texts, {.length = 32, .clusters = 3});
  const at::Tensor& centroids = profile.centroids;
  REQUIRE(centroids.sizes().vec() == std::vector<int64_t>{3, 4, 3, 32});
  CHECK(max_difference(centroids.sum(-1), at::ones({3, 4, 3})) < 1e-4);

  const TemporaryFolder folder;
  at::Tensor peaked = at::zeros_like(centroids);
  peaked.select(3, 20).fill_(1);
  save_profile(folder / "peaked", {peaked, profile.query_means, profile.query_magnitudes});
  const auto kept = [&](const std::filesystem::path& file, bool cumulative) {
    const std::string spec =
        fmt::format("proactive(prototype_path={:?}, cumulative={}, budget=13)", file.string(), cumulative);
    return prefilled(tiny().model(), make_press(spec), 30).kept()[0][0];
  };
  CHECK(kept(folder / "peaked", false) == joined({0, 1, 2, 3, 9}, span_of(22, 30)));
  CHECK(kept(source_dir() / "tests/fixtures/formats/prototypes-v1.safetensors", true) ==
        joined(span_of(0, 5), span_of(22, 30)));
}

TEST_CASE("a profile has the query statistics that TriAttention's own calibration finds") {
  const Pipeline& pipeline = tiny("llama");
  std::vector<TokenId> first = pipeline.tokenizer().encode(read_text_file(source_dir() / "examples/data/handbook.txt"));
  first.resize(256);
  const Profile profile = build_profile(pipeline, std::array{pipeline.tokenizer().decode(first)}, {.length = 256});
  const Safetensors theirs =
      read_safetensors(source_dir() / "tests/fixtures/conformance/assets/triattention-llama.safetensors");
  CHECK(max_difference(profile.query_means, theirs.tensors.at("query_means")) < 1e-4);
  CHECK(max_difference(profile.query_magnitudes, theirs.tensors.at("query_magnitudes")) < 1e-4);

  const TemporaryFolder folder;
  save_profile(folder / "profile", profile);
  const auto entries = [&](const char* spec, const std::filesystem::path& file) {
    const AnyPress press = make_press(fmt::format(fmt::runtime(spec), file.string()), Budget::count(20));
    return prefilled(pipeline.model(), press, 40).stats().entries_per_head();
  };
  CHECK(entries("triattention(path={:?})", folder / "profile") == 20);
  CHECK(entries("proactive(prototype_path={:?})", folder / "profile") == 20);
  CHECK_REFUSED(entries("triattention(path={:?})", source_dir() / "tests/fixtures/formats/prototypes-v1.safetensors"),
                "has no query statistics");
}
