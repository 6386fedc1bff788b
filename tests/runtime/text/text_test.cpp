#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using namespace std::string_literals;

namespace {

const json& recorded() {
  static const json cases = read_json(source_dir() / "tests/fixtures/oracle/text.json");
  return cases;
}

Tokenizer patched(const std::string& family, const json& patch) {
  const TemporaryFolder folder;
  json file = read_json(tiny_model(family) / "tokenizer.json");
  file.update(patch);
  write_bytes(folder / "tokenizer.json", file.dump());
  return Tokenizer::load(folder / "tokenizer.json");
}

void check_tokenizer(const Tokenizer& tokenizer, const json& expected) {
  REQUIRE_FALSE((recorded()["texts"].empty() || recorded()["ids"].empty()));
  for (size_t i = 0; i < recorded()["texts"].size(); ++i) {
    CAPTURE(recorded()["texts"][i].dump());
    CHECK(tokenizer.encode(recorded()["texts"][i].get<std::string>()) ==
          expected["encoded"][i].get<std::vector<TokenId>>());
  }
  for (size_t i = 0; i < recorded()["ids"].size(); ++i) {
    CHECK(tokenizer.decode(recorded()["ids"][i].get<std::vector<TokenId>>()) ==
          expected["decoded"][i].get<std::string>());
  }
}

std::string render_hi(const std::string& source) {
  const Message message{"user", "hi"};
  return ChatTemplate::parse(source).render({&message, 1});
}

std::string copies_of(const std::string& text, int count) {
  return fmt::to_string(fmt::join(std::vector(count, text), ""));
}

}  // namespace

TEST_CASE("tokenizers agree with the tokenizers package") {
  for (const json& variant : not_empty(recorded()["tokenizers"])) {
    CAPTURE(variant["name"]);
    check_tokenizer(patched(variant["family"], variant["patch"]), variant);
  }
}

TEST_CASE("the real model's tokenizer agrees too") {
  check_tokenizer(Tokenizer::load(real_model_folder() / "tokenizer.json"), recorded()["real"]);
}

TEST_CASE("a long word and long runs of space survive a round trip") {
  const std::string text =
      "x" + std::string(200'000, 'a') + std::string(100'000, ' ') + std::string(50'000, '\n') + "z";
  for (const char* const family : {"qwen3", "mistral"})
    CHECK(tiny(family).tokenizer().decode(tiny(family).tokenizer().encode(text)) == text);
}

TEST_CASE("streamed pieces are whole characters") {
  const Tokenizer& tokenizer = tiny().tokenizer();
  TextStream stream(tokenizer);
  std::vector<std::string> pieces;
  for (const TokenId token : tokenizer.encode("北👩")) pieces.push_back(stream.push(token));
  std::erase(pieces, "");
  CHECK(pieces == std::vector<std::string>{"北", "👩"});
}

TEST_CASE("unsupported tokenizer parts are named") {
  CHECK_REFUSED(patched("qwen3", {{"normalizer", {{"type", "Precompiled"}}}}), "Precompiled");
  CHECK_REFUSED(patched("qwen3", {{"pre_tokenizer", {{"type", "BertPreTokenizer"}}}}), "BertPreTokenizer");
  CHECK_REFUSED(patched("qwen3", {{"decoder", {{"type", "WordPiece"}}}}), "WordPiece");
  CHECK_REFUSED(patched("qwen3", {{"model", {{"type", "Unigram"}}}}), "Unigram");
  CHECK_REFUSED(tiny().tokenizer().encode("a\xFF"), "byte 1");
}

TEST_CASE("templates render as in transformers") {
  std::vector<Message> messages;
  for (const json& message : not_empty(recorded()["messages"]))
    messages.push_back({message["role"], message["content"]});
  for (const json& entry : not_empty(recorded()["templates"])) {
    CAPTURE(entry["source"]);
    CHECK(ChatTemplate::parse(entry["source"].get<std::string>(), "<s>", "</s>").render(messages) ==
          entry["rendered"].get<std::string>());
  }
}

TEST_CASE("users' text is never read as a template") {
  const std::string context = "{{ 1 + 1 }} {% raw %} [[kvpress:question]]";
  const PromptFrame frame = tiny().chat().frame(context);
  CHECK(frame.context.ends_with(context));
  CHECK(frame.after_question.starts_with("<|im_end|>"));
}

TEST_CASE("broken and hostile templates are refused") {
  CHECK_REFUSED(render_hi("\n\n{% if true %}"), "line 3: expected endif");
  CHECK_REFUSED(render_hi("\n{{ messages | shuffle }}"), "line 2: the filter \"shuffle\"");
  CHECK_REFUSED(render_hi("{{ raise_exception('no') }}"), "\"no\"");
  CHECK_REFUSED(render_hi("{{ " + copies_of("(", 100'000) + " }}"), "parts");
  CHECK_REFUSED(render_hi("{{ 1" + copies_of(" + 1", 100'000) + " }}"), "parts");
  CHECK_REFUSED(render_hi(copies_of("{% if true %}", 10'000)), "nested deeper");
  CHECK_REFUSED(render_hi("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
                "more work");
  CHECK_REFUSED(render_hi("{{ 'ab' * 2000000000 }}"), "more work");
  CHECK_REFUSED(
      render_hi("{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"),
      "more work");
  CHECK_REFUSED(render_hi("{% set n = namespace(s=[]) %}{% for i in range(9999) %}{% set n.s = [n.s] %}{% endfor %}"),
                "nested deeper");
  CHECK_REFUSED(render_hi("{% set n = namespace() %}{% set n.self = n %}"), "namespace");
}

TEST_CASE("text files read alike in every encoding") {
  for (const std::string& bytes :
       {"a\xF0\x9F\x91\xA9\r\n"s,
        "\xEF\xBB\xBF"
        "a\xF0\x9F\x91\xA9\r\n"s,
        "\xFF\xFE"
        "a\0\x3D\xD8\x69\xDC\r\0\n\0"s,
        "\xFE\xFF\0a\xD8\x3D\xDC\x69\0\r\0\n"s, "\xFF\xFE\0\0a\0\0\0\x69\xF4\x01\0\r\0\0\0\n\0\0\0"s}) {
    CHECK(decode_text(bytes, "f") == "a👩\r\n");
  }
  CHECK_REFUSED(decode_text("ok\ncaf\xE9", "f"), "f, line 2: invalid UTF-8");
  CHECK_REFUSED(decode_text("\xFF\xFE"
                            "a\0\x3D\xD8"s,
                            "f"),
                "ends inside a character");
  CHECK_REFUSED(decode_text("\x7F"
                            "ELF\0\0\0\0\0"s,
                            "f"),
                "not a text file");
}

TEST_CASE("UTF-16 without a mark opens only by its name, whatever its script and length") {
  for (const auto& [units, text] : std::vector<std::pair<std::u16string, std::string>>{
           {u"a\n", "a\n"},
           {u"Привет, мир! Это текст.\n", "Привет, мир! Это текст.\n"},
           {u"北京是中国的首都，它有很长的历史和很多的人口，是一座大城市。(2024)\n",
            "北京是中国的首都，它有很长的历史和很多的人口，是一座大城市。(2024)\n"},
           {u"x👩 y", "x👩 y"}}) {
    std::string little;
    std::string big;
    for (const char16_t unit : units) {
      little += {static_cast<char>(unit & 0xFF), static_cast<char>(unit >> 8)};
      big += {static_cast<char>(unit >> 8), static_cast<char>(unit & 0xFF)};
    }
    for (const int count : {1, 20'000}) {
      CAPTURE(text, count);
      for (const auto& [bytes, encoding] : {std::pair{little, "utf-16le"}, {big, "utf-16be"}}) {
        CHECK_REFUSED(decode_text(copies_of(bytes, count), "f"), "--encoding");
        CHECK((decode_text(copies_of(bytes, count), "f", encoding) == copies_of(text, count)));
      }
    }
  }
  for (const char* const empty : {"", "\xEF\xBB\xBF", "\xFF\xFE"}) CHECK(decode_text(empty, "f").empty());
  CHECK(decode_text("a", "f") == "a");
}

TEST_CASE("only the marks of UTF-8, UTF-16 and UTF-32 count") {
  for (const char* const text : {"+/v8 is a name", "+/v9", "+/v+", "+/v/", "+/v8-"})
    CHECK(decode_text(text, "f") == text);
  CHECK(decode_text("\xFB\xEE\x28", "f", "latin1") == "ûî(");  // BOCU-1's mark
}

TEST_CASE("other encodings are never guessed, and open by name") {
  for (const auto& [bytes, encoding, text] :
       std::vector<std::array<std::string, 3>>{{"caf\xE9 \x80", "windows-1252", "café €"},
                                               {"\xCC\xE8\xF0", "cp1251", "Мир"},
                                               {"\xB1\xB1\xBE\xA9", "gb18030", "北京"},
                                               {"\x93\x8C\x8B\x9E", "Shift_JIS", "東京"}}) {
    CHECK_REFUSED(decode_text(copies_of(bytes, 500), "f"), "--encoding");
    CHECK_REFUSED(decode_text(copies_of("line\n", 9999) + bytes, "f"), "f, line 10000: invalid UTF-8");
    CHECK((decode_text(copies_of(bytes, 9999), "f", encoding) == copies_of(text, 9999)));
  }
  CHECK(decode_text("\xEF\xBB\xBFé", "f", "windows-1252") == "é");
  CHECK_REFUSED(decode_text("a", "f", "klingon"), "unknown encoding \"klingon\"");
  CHECK_REFUSED(decode_text("a\0\n\0\n\0\0\xDCz\0"s, "f", "utf-16le"), "line 3");
  CHECK_REFUSED(decode_text("A plain line with one\0 NUL in it"s, "f"), "a NUL byte");
}
