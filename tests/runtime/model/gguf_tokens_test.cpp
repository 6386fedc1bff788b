#include <set>

#include "support/gguf.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr int normal_kind = 1;
constexpr int control_kind = 3;
constexpr int user_kind = 4;

/// The tiny Llama with a byte-level vocabulary: `first`, all of one kind, then "ab", "abc" and single characters.
class TokenFile {
 public:
  TokenFile(std::vector<std::string> first, int kind, const json& settings = json::object()) {
    std::vector<int> kinds(first.size(), kind);
    first.insert(first.end(), {"ab", "abc"});
    for (char c = 'z'; first.size() < 80; --c) first.emplace_back(1, c);
    kinds.resize(first.size(), normal_kind);
    json own{{"model", "gpt2"}, {"pre", "dbrx"}, {"tokens", first}, {"token_type", kinds}, {"merges", {"a b"}}};
    own.update(settings);
    json metadata;
    for (const auto& entry : own.items()) metadata["tokenizer.ggml." + entry.key()] = entry.value();
    const std::string bare = read_bytes(source_dir() / "tests/fixtures/oracle/families/llama.gguf");
    write_bytes(path(), with_metadata(replaced(bare, "tokenizer.ggml.model", "tokenizer.ggml.other"), metadata));
  }

  std::filesystem::path path() const { return folder_ / "model.gguf"; }
  Tokenizer tokenizer() const { return Tokenizer::load(path()); }
  std::set<TokenId> stops() const {
    const Model model = Model::load(path());
    return {model.stop_tokens().begin(), model.stop_tokens().end()};
  }

 private:
  TemporaryFolder folder_;
};

}  // namespace

TEST_CASE("a GGUF file's end tokens are known by their spelling, whatever their type") {
  const std::string end =
      GENERATE("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<eos>", "</s>", "<|endoftext|>",
               "<|end_of_text|>", "<EOT>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>",
               "<reponame>", "<|file_sep|>", "<|return|>");
  const int kind = GENERATE(normal_kind, control_kind, user_kind);
  CAPTURE(end, kind);
  const TokenFile file({"<|im_start|>", end, "<|fim_prefix|>"}, kind);
  CHECK(file.stops() == std::set<TokenId>{1});
  const Tokenizer tokenizer = file.tokenizer();
  CHECK(tokenizer.encode("ab" + end + "<|fim_prefix|>") == std::vector<TokenId>{3, 1, 2});
  CHECK(tokenizer.decode(std::vector<TokenId>{3, 1}) == "ab");
}

TEST_CASE("a GGUF file's end tokens are known by their ids") {
  const std::string role = GENERATE("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep");
  CAPTURE(role);
  const TokenFile file({"<zero>", "<stop>"}, normal_kind, {{role + "_token_id", 1}});
  CHECK(file.stops() == std::set<TokenId>{1});
  CHECK(file.tokenizer().encode("<stop>") == std::vector<TokenId>{1});
  CHECK(TokenFile({"<PAD>", "<gap>"}, control_kind, {{"fim_pad_token_id", 1}}).stops() == std::set<TokenId>{1});
}

TEST_CASE("a token that only looks like an end does not stop a GGUF model") {
  CHECK(TokenFile({"</s>", "<eos>"}, user_kind).stops() == std::set<TokenId>{1});
  CHECK(TokenFile({"</s>", "<|endoftext|>"}, normal_kind).stops() == std::set<TokenId>{1});
  CHECK(TokenFile({"<|end|>", "<|return|>", "<|call|>"}, control_kind).stops() == std::set<TokenId>{1, 2});
}

TEST_CASE("an id outside a GGUF file's vocabulary counts as absent") {
  const std::string role = GENERATE("bos", "eos", "eot", "unknown", "padding", "fim_pad");
  const int64_t id = GENERATE(-1, 80, int64_t{0xFFFF'FFFF});
  CAPTURE(role, id);
  const TokenFile file({"<|im_end|>"}, control_kind, {{role + "_token_id", id}, {"add_bos_token", true}});
  CHECK(file.stops() == std::set<TokenId>{0});
  CHECK(file.tokenizer().leading_tokens().empty());
  CHECK(ChatTemplate::load(file.path()).bos_token().empty());
}

TEST_CASE("a GGUF file's rule for words says whether texts start with BOS, and whether a known word stays whole") {
  const auto [rule, has_bos, stays_whole] = GENERATE(table<std::string, bool, bool>({{"llama-bpe", true, true},
                                                                                     {"llama3", true, true},
                                                                                     {"llama-v3", true, true},
                                                                                     {"falcon3", true, true},
                                                                                     {"tekken", true, true},
                                                                                     {"pixtral", true, true},
                                                                                     {"smaug-bpe", false, true},
                                                                                     {"dbrx", false, false},
                                                                                     {"qwen2", false, false},
                                                                                     {"gpt-2", false, false},
                                                                                     {"smollm", false, false}}));
  CAPTURE(rule);
  json settings{{"pre", rule}, {"bos_token_id", 0}};
  for (const bool is_expected : {has_bos, !has_bos}) {
    const TokenFile file({"<begin>"}, control_kind, settings);
    CHECK(file.tokenizer().leading_tokens().size() == (is_expected ? 1 : 0));
    CHECK(ChatTemplate::load(file.path()).bos_token() == (is_expected ? "<begin>" : ""));
    CHECK(file.tokenizer().encode("abc").size() == (stays_whole ? 1 : 2));
    settings["add_bos_token"] = !has_bos;
  }
}

TEST_CASE("a SentencePiece file without ids has the usual ones") {
  const TokenFile file({"<u>", "<b>", "<e>"}, control_kind, {{"model", "llama"}, {"scores", std::vector(80, 0.5)}});
  const Tokenizer tokenizer = file.tokenizer();
  CHECK(std::ranges::equal(tokenizer.leading_tokens(), std::array{1}));
  CHECK(file.stops() == std::set<TokenId>{2});
}

TEST_CASE("a GGUF file without causal attention is refused") {
  const TemporaryFolder folder;
  const std::string bytes = read_bytes(source_dir() / "tests/fixtures/oracle/families/llama.gguf");
  write_bytes(folder / "model", with_metadata(bytes, {{"llama.attention.causal", false}}));
  CHECK_REFUSED(Model::load(folder / "model"), "llama.attention.causal");
}
