#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

json recorded_for_files() { return read_json(source_dir() / "tests/fixtures/oracle/tokenizer_files.json"); }

/// A tiny tokenizer.json with a patch, and other `files` beside it.
Tokenizer tokenizer_among(const std::string& family, const json& patch, const json& files = json::object()) {
  const TemporaryFolder folder;
  json file = read_json(tiny_model(family) / "tokenizer.json");
  file.update(patch);
  write_bytes(folder / "tokenizer.json", file.dump());
  for (const auto& other : files.items()) write_bytes(folder / other.key(), other.value().dump());
  return Tokenizer::load(folder / "tokenizer.json");
}

std::string times(std::string_view text, int count) { return fmt::to_string(fmt::join(std::vector(count, text), "")); }

}  // namespace

TEST_CASE("the files beside tokenizer.json change it as they do in transformers") {
  const json all = recorded_for_files();
  REQUIRE_FALSE(all["texts"].empty());
  for (const json& entry : not_empty(all["files"])) {
    const Tokenizer tokenizer = tokenizer_among(entry["family"], entry["patch"], entry["files"]);
    for (size_t i = 0; i < all["texts"].size(); ++i) {
      CAPTURE(entry["name"], all["texts"][i]);
      const auto expected = entry["encoded"][i].get<std::vector<TokenId>>();
      CHECK(tokenizer.encode(all["texts"][i].get<std::string>()) == expected);
      CHECK(tokenizer.decode(expected) == entry["decoded"][i].get<std::string>());
    }
  }
}

TEST_CASE("a tokenizer_config.json that is ambiguous or unsupported is refused by name") {
  const auto with_config = [](const json& config) {
    return tokenizer_among("qwen3", json::object(), {{"tokenizer_config.json", config}});
  };
  const auto listing = [&](const std::string& id, const json& token) {
    return with_config({{"added_tokens_decoder", {{id, token}}}});
  };
  CHECK_REFUSED(listing("1", {{"content", "<renamed>"}}), "gives \"<renamed>\" the id 1,");
  CHECK_REFUSED(listing("9000", {{"content", "<far>"}}), "gives \"<far>\" the id 9000,");
  CHECK_REFUSED(listing("first", {{"content", "K"}}), "added_tokens_decoder.first");
  CHECK_REFUSED(listing("5", {{"content", "K"}, {"single_word", true}}), "added_tokens_decoder.5.single_word");
  CHECK_REFUSED(with_config({{"split_special_tokens", true}}), "split_special_tokens");
}

TEST_CASE("combining marks are ordered and composed as by the tokenizers package") {
  std::map<std::string, Tokenizer> by_form;
  for (const char* const form : {"NFC", "NFKC"})
    by_form.emplace(form, tokenizer_among("qwen3", {{"normalizer", {{"type", form}}}}));
  const json all = recorded_for_files();
  for (const json& entry : not_empty(all["marks"])) {
    CAPTURE(entry.dump(-1, ' ', /*ensure_ascii=*/true));
    const Tokenizer& tokenizer = by_form.at(entry["form"]);
    CHECK(tokenizer.decode(tokenizer.encode(entry["text"].get<std::string>())) == entry["normal"].get<std::string>());
  }
}

// In quadratic time, each of these would take many minutes.
TEST_CASE("very long runs of marks and of stripped space are tokenized") {
  constexpr int count = 400'000;
  const Tokenizer& composing = tiny("qwen3").tokenizer();
  const std::string ordered = "\u00e1" + times("\u0316", count) + times("\u0301", count - 1);
  CHECK((composing.decode(composing.encode("a" + times("\u0301\u0316", count))) == ordered));

  const json line_end{{"id", 2000}, {"content", "\n"}, {"lstrip", true}, {"rstrip", true}};
  const Tokenizer stripping = tokenizer_among("qwen3", {{"added_tokens", {line_end}}});
  CHECK((stripping.encode(times(" \n ", count)) == std::vector<TokenId>(count, 2000)));
}

TEST_CASE("stray bytes spoil no whole character beside them, streamed or not") {
  const Tokenizer& tokenizer = tiny("mistral").tokenizer();
  const std::string bad = "\uFFFD";
  // Each piece decodes alike whatever follows, as none starts with a byte that could finish a character.
  const std::vector<std::pair<std::string, std::string>> pieces{
      {"a", "a"},    {"é", "é"},    {"灯", "灯"},        {"🌊", "🌊"}, {"\xF0\x9F\x8C", bad},
      {"\xE7", bad}, {"\xFF", bad}, {"é\x80", "é" + bad}};
  std::mt19937 random(0);
  for (int round = 0; round < 200; ++round) {
    std::vector<TokenId> tokens;
    std::string expected;
    std::string streamed;
    TextStream stream(tokenizer);
    for (int i = 0; i < 6; ++i) {
      const auto& [bytes, text] = pieces[random() % pieces.size()];
      for (const unsigned char byte : bytes) {
        tokens.push_back(tokenizer.find(fmt::format("<0x{:02X}>", byte)).value());
        streamed += stream.push(tokens.back());
      }
      expected += text;
      if (text != bad) CHECK(streamed == expected);
    }
    CHECK(streamed + stream.finish() == expected);
    CHECK(tokenizer.decode(tokens) == expected);
  }
}
