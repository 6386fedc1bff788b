#include "text/tokenizer_config.hpp"

#include <map>
#include <set>

#include "core/fail.hpp"
#include "formats/special_tokens.hpp"
#include "text/bpe.hpp"
#include "text/word_splitter.hpp"

namespace kvpress::detail {
namespace {

/// Edits the "added_tokens" of a tokenizer.json. Stored runs hold its digest, so nothing is written without need.
class AddedTokenList {
 public:
  AddedTokenList(const Field& tokenizer, Json& document)
      : vocabulary_(tokenizer["model"]["vocab"].json()), document_(document) {
    for (const Json& id : vocabulary_) {
      if (id.is_number_unsigned() && id <= max_token_id) next_id_ = std::max(next_id_, id.get<int64_t>() + 1);
    }
    if (!tokenizer["added_tokens"]) return;
    for (size_t index = 0; const Field& token : tokenizer["added_tokens"].items()) {
      places_[token["content"].text()] = index++;
      next_id_ = std::max(next_id_, token["id"].integer(0, max_token_id) + 1);
    }
  }

  bool is_added(const std::string& content) const { return places_.contains(content); }
  bool is_new(const std::string& content) const { return !is_added(content) && !vocabulary_.contains(content); }
  int64_t next_id() const { return next_id_; }

  /// Adds the token if need be. One that the tokenizer knows keeps its id, and another gets next_id().
  Json& entry(const std::string& content) {
    Json& list = document_["added_tokens"];
    if (!is_added(content)) {
      list.push_back({{"id", is_new(content) ? Json(next_id_++) : vocabulary_[content]}, {"content", content}});
      places_[content] = list.size() - 1;
    }
    return list[places_.at(content)];
  }

 private:
  const Json& vocabulary_;
  Json& document_;
  std::map<std::string, size_t> places_;
  int64_t next_id_ = 0;
};

/// The special tokens, in the order in which new ones get their ids: those with a name, and then the others.
std::vector<std::string> all_special_tokens(const std::filesystem::path& folder, const Field& config) {
  SpecialTokens named = read_special_tokens(folder);
  std::vector<std::string> tokens;
  for (const char* const name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (const auto node = named.extract(name)) tokens.push_back(node.mapped());
  }
  for (const auto& entry : named) tokens.push_back(entry.second);
  const std::filesystem::path map_file = folder / "special_tokens_map.json";
  const Json map = config["added_tokens_decoder"] ? Json::object() : read_optional(map_file);
  for (const Field& settings : {config, Field(map, map_file)}) {
    for (const Field& list : {settings["extra_special_tokens"], settings["additional_special_tokens"]}) {
      if (!list.is_list()) continue;
      for (const Field& token : list.items()) tokens.push_back((token.is_object() ? token["content"] : token).text());
    }
  }
  std::erase(tokens, "");
  return tokens;
}

void add_listed_tokens(const std::filesystem::path& file, const Field& config, Json& document) {
  const std::vector<std::string> specials = all_special_tokens(file.parent_path(), config);
  const std::set<std::string> are_special(specials.begin(), specials.end());
  AddedTokenList added(Field(document, file), document);
  for (const ListedToken& token : read_listed_tokens(file.parent_path())) {
    const bool is_from_config = !token.flags.is_null();
    if (!is_from_config && added.is_added(token.content)) continue;
    // transformers would give it the next id, so it is unclear with which the model was trained.
    if (added.is_new(token.content) && token.id != added.next_id()) {
      fail("{}: {} gives {:?} the id {}, but tokenizer.json lacks that token, and its next free id is {}",
           file.parent_path().string(),
           is_from_config ? "added_tokens_decoder in tokenizer_config.json" : "added_tokens.json", token.content,
           token.id, added.next_id());
    }
    added.entry(token.content)
        .update(is_from_config ? token.flags : Json{{"special", are_special.contains(token.content)}});
  }
  for (const std::string& content : specials) added.entry(content)["special"] = true;
}

/// Makes `document[name]` a Sequence of its parts, less those that `is_dropped`, and returns their list.
Json& parts_without(Json& document, const std::string& source, const char* name, const char* key,
                    const std::function<bool(const std::string& type)>& is_dropped) {
  Json parts = Json::array();
  for (const Field& part : sequence_parts(Field(document, source)[name], key)) {
    if (!is_dropped(part["type"].text())) parts.push_back(part.json());
  }
  document[name] = {{"type", "Sequence"}, {key, parts}};
  return document[name][key];
}

bool marks_start_of_text(const Field& tokenizer) {
  const auto marks = [](const Field& part) {
    const bool is_usual = part["add_prefix_space"].flag_or(true);
    return part["type"].text() == "Prepend" ||
           (part["type"].text() == "Metaspace" &&
            part["prepend_scheme"].text_or(is_usual ? "always" : "never") != "never");
  };
  return std::ranges::any_of(sequence_parts(tokenizer["normalizer"], "normalizers"), marks) ||
         std::ranges::any_of(sequence_parts(tokenizer["pre_tokenizer"], "pretokenizers"), marks);
}

/// For a SentencePiece-style tokenizer, whose file says otherwise.
void set_start_mark(bool is_wanted, const std::string& source, Json& document) {
  const Json metaspace{
      {"type", "Metaspace"}, {"replacement", "▁"}, {"split", false}, {"prepend_scheme", is_wanted ? "first" : "never"}};
  const auto is_about_start = [](const std::string& type) {
    return type == "Prepend" || type == "Metaspace" || type == "Strip";
  };
  parts_without(document, source, "normalizer", "normalizers", is_about_start);
  parts_without(document, source, "pre_tokenizer", "pretokenizers", is_about_start).push_back(metaspace);
  parts_without(document, source, "decoder", "decoders", is_about_start).push_back(metaspace);
}

/// Only these classes take the setting in every version of transformers.
void apply_prefix_space(const Field& config, const std::string& source, Json& document) {
  if (!config["add_prefix_space"]) return;
  const bool is_wanted = config["add_prefix_space"].flag_or(false);
  const std::string kind = config["tokenizer_class"].text_or("");
  const Field tokenizer(document, source);
  if (kind.starts_with("GPT2Tokenizer") && tokenizer["pre_tokenizer"]["type"].text_or("") == "ByteLevel") {
    document["pre_tokenizer"]["add_prefix_space"] = is_wanted;
  } else if (kind.starts_with("LlamaTokenizer") && tokenizer["model"]["byte_fallback"].flag_or(false) &&
             marks_start_of_text(tokenizer) != is_wanted) {
    set_start_mark(is_wanted, source, document);
  }
}

}  // namespace

void apply_tokenizer_config(const std::filesystem::path& file, Json& document) {
  if (!Field(document, file)["model"]["vocab"].is_object()) return;  // Bpe refuses it, with the cause.
  const std::filesystem::path config_file = file.parent_path() / "tokenizer_config.json";
  const Json settings = read_optional(config_file);
  const Field config(settings, config_file);
  if (config["split_special_tokens"].flag_or(false))
    config["split_special_tokens"].refuse("is not supported, as it would turn a chat template's tokens into text");
  add_listed_tokens(file, config, document);
  apply_prefix_space(config, file.string(), document);
}

}  // namespace kvpress::detail
