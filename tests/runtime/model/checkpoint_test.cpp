#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

constexpr const char* embedding_name = "model.embed_tokens.weight";
constexpr const char* head_name = "lm_head.weight";

at::Tensor logits_of(const std::map<std::string, at::Tensor>& tensors, bool tied, at::ScalarType type) {
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"tie_word_embeddings", tied}});
  write_safetensors(folder / "model.safetensors", {tensors});
  const Model model = Model::load(folder.path(), {type, {device()}});
  Session session(model.info());
  return model.forward(session, random_tokens(5), Phase::context, Logits::all);
}

void patch_file(const std::filesystem::path& file, const json& patch) {
  json document = read_json(file);
  document.merge_patch(patch);
  write_bytes(file, document.dump());
}

}  // namespace

TEST_CASE("a stored head counts, whatever the tied flag says") {
  auto tensors = read_safetensors(tiny_model("qwen3") / "model.safetensors").tensors;
  const at::Tensor embedding = tensors.at(embedding_name).to(at::kBFloat16);
  tensors[embedding_name] = embedding;
  const at::ScalarType type = GENERATE(at::kBFloat16, at::kFloat);  // Mapped, and converted.

  tensors[head_name] = embedding.clone();
  const at::Tensor with_equal_head = logits_of(tensors, false, type);
  CHECK(logits_of(tensors, true, type).equal(with_equal_head));
  for (const char* const left_out : {embedding_name, head_name}) {
    auto fewer = tensors;
    fewer.erase(left_out);
    CHECK(logits_of(fewer, true, type).equal(with_equal_head));
    CHECK_REFUSED(logits_of(fewer, false, type), left_out);
  }

  tensors[head_name][-1][-1].add_(1);
  const at::Tensor with_own_head = logits_of(tensors, false, type);
  CHECK(!with_own_head.equal(with_equal_head));
  CHECK(logits_of(tensors, true, type).equal(with_own_head));
}

TEST_CASE("the tokenizer's end token stops a generation too") {
  const TemporaryFolder folder;
  copy_model("llama", folder.path());
  const std::string fingerprint = Model::load(folder.path()).info()->fingerprint();
  write_bytes(folder / "generation_config.json", R"({"eos_token_id": [7, 8]})");
  const auto stop_tokens = [&] {
    const Model model = Model::load(folder.path());
    CHECK(model.info()->fingerprint() == fingerprint);
    return std::vector(model.stop_tokens().begin(), model.stop_tokens().end());
  };
  const Tokenizer& tokenizer = tiny("llama").tokenizer();

  for (const std::string token : {"<|im_end|>", "K"}) {  // An added token, and one of the vocabulary.
    for (const json& form : {json(token), json{{"content", token}}}) {
      write_bytes(folder / "tokenizer_config.json", json{{"eos_token", form}}.dump());
      CHECK(stop_tokens() == std::vector<TokenId>{7, 8, tokenizer.find(token).value()});
      std::filesystem::rename(folder / "tokenizer_config.json", folder / "special_tokens_map.json");
      CHECK(stop_tokens() == std::vector<TokenId>{7, 8, tokenizer.find(token).value()});
      std::filesystem::remove(folder / "special_tokens_map.json");
    }
  }
  for (const json& token : {json(nullptr), json("<no such token>")}) {
    write_bytes(folder / "tokenizer_config.json", json{{"eos_token", token}}.dump());
    CHECK(stop_tokens() == std::vector<TokenId>{7, 8});
  }
  const json listed{{std::to_string(tokenizer.size()), {{"content", "<no such token>"}}}};
  patch_file(folder / "tokenizer_config.json", {{"added_tokens_decoder", listed}});
  CHECK(stop_tokens() == std::vector<TokenId>{7, 8, static_cast<TokenId>(tokenizer.size())});
  patch_file(folder / "tokenizer_config.json", {{"eos_token", "K"}});
  patch_file(folder / "generation_config.json", {{"eos_token_id", tokenizer.find("K").value()}});
  CHECK(stop_tokens().size() == 1);
}
