#include "core/special_tokens.hpp"

#include <fstream>

#include "core/gguf.hpp"
#include "core/json.hpp"

namespace kvpress::detail {
namespace {

Json read_optional(const std::filesystem::path& file) { return exists(file) ? read_json(file) : Json::object(); }

/// A token is a string, or an object with a "content". Flags such as "add_bos_token" are neither.
void add_tokens(const Json& settings, SpecialTokens& tokens) {
  for (const auto& entry : settings.items()) {
    const Json& text = entry.value().contains("content") ? entry.value()["content"] : entry.value();
    if (entry.key().ends_with("_token") && text.is_string()) tokens[entry.key()] = text.get<std::string>();
  }
}

/// Reads tokenizer.json only as far as one token's id. The file may have 30 MB, but its added tokens come first.
class TokenSearch : public nlohmann::json_sax<Json> {
 public:
  explicit TokenSearch(std::string wanted) : wanted_(std::move(wanted)) {}
  std::optional<TokenId> result() const { return added_id_ ? added_id_ : vocabulary_id_; }

  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_array() override { return leave(); }
  bool end_object() override {
    if (in_added_token() && content_ == wanted_) added_id_ = id_;
    return !added_id_ && leave();
  }
  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }
  bool string(std::string& text) override {
    if (in_added_token() && path_[2] == "content") content_ = text;
    return true;
  }
  bool number_unsigned(uint64_t number) override {
    if (!std::in_range<TokenId>(number)) return true;
    if (in_added_token() && path_[2] == "id") id_ = static_cast<TokenId>(number);
    if (in_vocabulary() && path_[2] == wanted_) vocabulary_id_ = static_cast<TokenId>(number);
    return true;
  }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool binary(binary_t&) override { return true; }
  /// A model runs without a tokenizer, and Tokenizer::load() reports a damaged one.
  bool parse_error(size_t, const std::string&, const Json::exception&) override { return false; }

 private:
  bool in_added_token() const { return path_.size() == 3 && path_[0] == "added_tokens"; }
  bool in_vocabulary() const { return path_.size() == 3 && path_[0] == "model" && path_[1] == "vocab"; }
  bool enter() {
    path_.emplace_back();
    return path_.size() <= max_json_depth;
  }
  bool leave() {
    path_.pop_back();
    return true;
  }

  std::string wanted_;
  std::vector<std::string> path_;  ///< The current key at each level; empty in a list.
  std::optional<std::string> content_;
  std::optional<TokenId> id_;
  std::optional<TokenId> added_id_;
  std::optional<TokenId> vocabulary_id_;
};

}  // namespace

SpecialTokens read_special_tokens(const std::filesystem::path& folder) {
  const Json config = read_optional(folder / "tokenizer_config.json");
  const Json map = read_optional(folder / "special_tokens_map.json");
  // As in transformers, the map overrules only a config of the older kind, which does not list the added tokens.
  const bool config_rules = config.contains("added_tokens_decoder");
  SpecialTokens tokens;
  add_tokens(config_rules ? map : config, tokens);
  add_tokens(config_rules ? config : map, tokens);
  if (config.contains("extra_special_tokens")) add_tokens(config["extra_special_tokens"], tokens);
  return tokens;
}

SpecialTokens read_special_tokens(const Gguf& file) {
  const Field list = file["tokenizer.ggml.tokens"];
  SpecialTokens tokens;
  for (const auto& [name, key] : {std::pair("bos", "bos"), {"eos", "eos"}, {"unk", "unknown"}, {"pad", "padding"}}) {
    const Field id = file[std::string("tokenizer.ggml.") + key + "_token_id"];
    if (!id || !list.is_list()) continue;
    const Json& token = list.json()[id.integer(0, std::ssize(list.json()) - 1)];
    if (token.is_string()) tokens[std::string(name) + "_token"] = token.get<std::string>();
  }
  // Qwen's files name a first token that their texts do not start with.
  const bool template_uses_bos = file["tokenizer.chat_template"].text_or("").find("bos_token") != std::string::npos;
  const bool is_qwen = file["general.architecture"].text_or("").starts_with("qwen");
  if (!file["tokenizer.ggml.add_bos_token"].flag_or(!is_qwen) && !template_uses_bos) tokens.erase("bos_token");
  return tokens;
}

std::optional<TokenId> read_end_token(const std::filesystem::path& folder) {
  const std::string text = read_special_tokens(folder)["eos_token"];
  const std::filesystem::path file = folder / "tokenizer.json";
  if (text.empty() || !is_regular_file(file)) return std::nullopt;
  std::ifstream stream(file, std::ios::binary);
  TokenSearch search(text);
  Json::sax_parse(stream, &search);
  return search.result();
}

}  // namespace kvpress::detail
