#include "support/gguf.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Tokenizer byte_level_with(std::string_view from, std::string_view to) {
  const TemporaryFolder folder;
  write_bytes(folder / "tokenizer", replaced(read_bytes(gguf_file("byte-level.gguf")), gguf_text(from), gguf_text(to)));
  return Tokenizer::load(folder / "tokenizer");
}

}  // namespace

TEST_CASE("a GGUF file's tokenizer gives llama.cpp's tokens, and decodes them") {
  const json recorded = read_json(gguf_file("tokens.json"));
  for (const char* const cases : {"texts", "rules", "files"}) REQUIRE_FALSE(recorded[cases].empty());
  const auto check = [&](const Tokenizer& tokenizer, const json& expected, bool spaces_added_tokens) {
    REQUIRE(expected.size() == recorded["texts"].size());
    for (size_t i = 0; i < expected.size(); ++i) {
      const std::string text = recorded["texts"][i];
      CAPTURE(text);
      const std::vector<TokenId> tokens = tokenizer.encode(text);
      if (!expected[i].is_null()) CHECK(json(tokens) == expected[i]);
      if (!spaces_added_tokens || tokenizer.added_tokens_in(text).empty())
        CHECK(tokenizer.decode(tokens, true) == text);
    }
  };
  for (const auto& rule : recorded["rules"].items()) {
    CAPTURE(rule.key());
    check(byte_level_with("qwen2", rule.key()), rule.value(), false);
  }
  for (const auto& file : recorded["files"].items()) {
    CAPTURE(file.key());
    check(Tokenizer::load(gguf_file(file.key())), file.value(), file.key() != "unspaced.gguf");
  }
}

TEST_CASE("a GGUF tokenizer does what its model was trained with, where the file does not say it") {
  const Tokenizer qwen = Tokenizer::load(gguf_file("byte-level.gguf"));
  CHECK(qwen.encode("cafe\u0301") == qwen.encode("caf\u00e9"));

  const TemporaryFolder folder;
  for (const char* const name : {"Phi 3.5 Mini Instruct", "phi-3-mini-4k"}) {
    write_bytes(folder / "phi", replaced(read_bytes(gguf_file("phi.gguf")), gguf_text("Phi3"), gguf_text(name)));
    const Tokenizer phi = Tokenizer::load(folder / "phi");
    CHECK(phi.encode("<|im_end|>\n the") == phi.encode("<|im_end|>the"));
  }
}

TEST_CASE("a GGUF tokenizer that is not known is refused, never guessed") {
  CHECK_REFUSED(byte_level_with("qwen2", "deepseek-v3"), "tokenizer.ggml.pre is \"deepseek-v3\"; supported are");
  CHECK_REFUSED(byte_level_with("tokenizer.ggml.pre", "other"), "tokenizer.ggml.pre is missing");
  CHECK_REFUSED(byte_level_with("gpt2", "t5"), "tokenizer.ggml.model is \"t5\"");
  CHECK_REFUSED(byte_level_with("gpt2", "llama"), "tokenizer.ggml.scores");

  const TemporaryFolder folder;
  write_bytes(folder / "long",
              replaced(read_bytes(gguf_file("spaced.gguf")), gguf_text("<0x00>"), gguf_text(std::string(40'000, 'a'))));
  CHECK_REFUSED(Tokenizer::load(folder / "long"), "far too long");
}

TEST_CASE("a GGUF file has its template and its special tokens") {
  const ChatTemplate chat = ChatTemplate::load(gguf_file("mixed.gguf"));
  CHECK(chat.render(std::vector<Message>{{"user", "Hi"}}) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
  CHECK(chat.bos_token().empty());  // The file names one, but says that texts do not start with it.
  CHECK(!ChatTemplate::load(gguf_file("byte-level.gguf")).exists());

  const TemporaryFolder folder;
  write_bytes(folder / "own.jinja", "{{ messages[0].content }}{{ eos_token }}");
  const ChatTemplate own = ChatTemplate::load(gguf_file("mixed.gguf"), folder / "own.jinja");
  CHECK(own.render(std::vector<Message>{{"user", "Hi"}}) == "Hi<|im_end|>");

  const Tokenizer tokenizer = Tokenizer::load(gguf_file("mixed.gguf"));
  CHECK(tokenizer.decode(tokenizer.encode("<think>a<|im_end|>")) == "<think>a");
}
