#include "formats/special_tokens.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>

#include "core/json.hpp"
#include "formats/gguf_tokens.hpp"

namespace kvpress::detail {
namespace {

/// A token is a string, or an object with a "content". Flags such as "add_bos_token" are neither.
void add_tokens(const Json& settings, SpecialTokens& tokens) {
  for (const auto& entry : settings.items()) {
    const Json& text = entry.value().contains("content") ? entry.value()["content"] : entry.value();
    if (entry.key().ends_with("_token") && text.is_string()) tokens[entry.key()] = text.get<std::string>();
  }
}

ListedToken read_listed_token(const Field& listed, const std::string& id) {
  const Field entry = listed[id];
  ListedToken token{.content = entry["content"].text()};
  const auto [end, error] = std::from_chars(id.data(), id.data() + id.size(), token.id);
  if (error != std::errc() || end != id.data() + id.size() || token.id < 0) entry.refuse("must have an id as its key");
  if (entry["single_word"].flag_or(false)) entry["single_word"].refuse("is not supported");
  const bool special = entry["special"].flag_or(false);
  token.flags = {{"special", special},
                 {"normalized", entry["normalized"].flag_or(!special)},
                 {"lstrip", entry["lstrip"].flag_or(false)},
                 {"rstrip", entry["rstrip"].flag_or(false)}};
  return token;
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

Json read_optional(const std::filesystem::path& file) { return exists(file) ? read_json(file) : Json::object(); }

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
  const GgufTokens roles(file);
  SpecialTokens tokens;
  for (const auto& [name, key] : {std::pair("bos", "bos"), {"eos", "eos"}, {"unk", "unknown"}, {"pad", "padding"}}) {
    if (const std::optional<TokenId> id = roles.id_of(key); id && list)
      tokens[std::string(name) + "_token"] = list.json()[*id].get<std::string>();
  }
  // Qwen's files, among others, name a first token that their texts do not start with.
  const bool template_uses_bos = file["tokenizer.chat_template"].text_or("").find("bos_token") != std::string::npos;
  if (!roles.adds_bos() && !template_uses_bos) tokens.erase("bos_token");
  return tokens;
}

std::vector<ListedToken> read_listed_tokens(const std::filesystem::path& folder) {
  const std::filesystem::path config_file = folder / "tokenizer_config.json";
  const Json config = read_optional(config_file);
  std::vector<ListedToken> tokens;
  if (const Field listed = Field(config, config_file)["added_tokens_decoder"]) {
    if (!listed.is_object()) listed.refuse("must be an object");
    for (const auto& entry : listed.json().items()) tokens.push_back(read_listed_token(listed, entry.key()));
  } else {
    const std::filesystem::path file = folder / "added_tokens.json";
    const Json ids = read_optional(file);
    for (const auto& entry : ids.items())
      tokens.push_back({static_cast<TokenId>(Field(ids, file)[entry.key()].integer(0)), entry.key()});
  }
  std::ranges::sort(tokens, {}, &ListedToken::id);
  return tokens;
}

std::optional<TokenId> read_end_token(const std::filesystem::path& folder) {
  const std::string text = read_special_tokens(folder)["eos_token"];
  const std::filesystem::path file = folder / "tokenizer.json";
  if (text.empty() || !is_regular_file(file)) return std::nullopt;
  std::ifstream stream(file, std::ios::binary);
  TokenSearch search(text);
  Json::sax_parse(stream, &search);
  if (search.result()) return search.result();
  for (const ListedToken& token : read_listed_tokens(folder)) {
    if (token.content == text) return token.id;
  }
  return std::nullopt;
}

}  // namespace kvpress::detail
