#include "text/tokenizer_document.hpp"

#include <fmt/ranges.h>

#include "formats/gguf_tokens.hpp"
#include "text/regex.hpp"
#include "text/tokenizer_config.hpp"
#include "text/word_splitter.hpp"

namespace kvpress::detail {
namespace {

/// A GGUF file only names the rule by which its byte-level tokenizer cuts text into words.
struct WordRule {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  ///< Each cuts the words of the one before.
  bool keeps_known_words = false;     ///< A word that is a token needs no merges.
  bool composes_accents = false;      ///< NFC, which the model was trained with and the file leaves out
};

std::vector<WordRule> word_rules() {
  const std::string endings = "'s|'t|'re|'ve|'m|'ll|'d";
  const std::string gpt2(gpt2_word_pattern);
  constexpr std::string_view lead = R"([^\r\n\p{L}\p{N}]?)";
  constexpr std::string_view spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto by_letters = [&](int digits) {
    return fmt::format(R"((?i:{})|{}\p{{L}}+|\p{{N}}{{1,{}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{})", endings, lead, digits,
                       spaces);
  };
  const auto by_case = [&](int digits, std::string_view ending) {
    return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|\p{{N}}{{1,{4}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})", lead,
                       R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending, digits, spaces);
  };
  return {// The converter calls Llama 3's vocabulary smaug-bpe if it adds no BOS, as SmolLM3's does not.
          {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "smaug-bpe"},
           .patterns = {by_letters(3)},
           .keeps_known_words = true},
          {.names = {"dbrx"}, .patterns = {by_letters(3)}},
          {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {by_letters(1)}, .composes_accents = true},
          {.names = {"gpt-2", "olmo"}, .patterns = {gpt2}},
          {.names = {"smollm", "refact", "starcoder"}, .patterns = {R"(\p{N})", gpt2}},
          {.names = {"tekken", "pixtral"}, .patterns = {by_case(1, "")}, .keeps_known_words = true},
          {.names = {"gpt-4o"}, .patterns = {by_case(3, "(?i:" + endings + ")?")}}};
}

WordRule word_rule_of(const Field& name) {
  if (!name) name.refuse("is missing, so the file does not say how text is cut into words; convert the model again");
  std::vector<std::string_view> known;
  for (const WordRule& rule : word_rules()) {
    if (std::ranges::count(rule.names, name.text()) > 0) return rule;
    known.insert(known.end(), rule.names.begin(), rule.names.end());
  }
  name.refuse(fmt::format("is {:?}; supported are {}", name.text(), fmt::join(known, ", ")));
}

/// A list with an item for each token.
const Json& per_token(const Field& list, const Json& tokens) {
  if (!list.is_list() || list.json().size() != tokens.size()) list.refuse("must have an item for each token");
  return list.json();
}

/// Phi-3's added tokens take the spaces after them, which only the model's name tells.
bool strips_after_added_tokens(const Gguf& file) {
  bool is_phi3 = false;
  Regex("(?i)phi[- ]?3").split(file["general.name"].text_or(""), [&](std::string_view, bool is_match) {
    is_phi3 |= is_match;
  });
  return is_phi3;
}

void add_vocabulary(const Gguf& file, const GgufTokens& roles, Json& document) {
  const Field list = file["tokenizer.ggml.tokens"];
  const Json& tokens = list.json();
  if (!list.is_list()) list.refuse("must be a list of strings");
  const bool strips = strips_after_added_tokens(file);
  Json& vocabulary = document["model"]["vocab"] = Json::object();
  for (size_t id = 0; id < tokens.size(); ++id) {
    const auto is = [own = roles.kind_of(static_cast<TokenId>(id))](TokenKind kind) { return own == kind; };
    if (is(TokenKind::unused)) continue;
    const auto& token = tokens[id].get_ref<const std::string&>();
    vocabulary[token] = id;
    if (is(TokenKind::unknown)) document["model"]["unk_token"] = token;
    const bool is_special = is(TokenKind::unknown) || is(TokenKind::control);
    if (!is_special && !is(TokenKind::user_defined)) continue;
    const bool keeps_spaces = !strips || token == "<unk>" || token == "<s>" || token == "<|endoftext|>";
    document["added_tokens"].push_back(
        {{"id", id}, {"content", token}, {"special", is_special}, {"normalized", false}, {"rstrip", !keeps_spaces}});
  }
}

void add_leading_token(TokenId bos, Json& document) {
  Json& processor = document["post_processor"];
  processor["type"] = "TemplateProcessing";
  processor["single"][0]["SpecialToken"]["id"] = "bos";
  processor["special_tokens"]["bos"]["ids"][0] = bos;
}

Json byte_level_document(const Gguf& file) {
  const WordRule rule = word_rule_of(file["tokenizer.ggml.pre"]);
  Json splitters = Json::array();
  for (const std::string& pattern : rule.patterns)
    splitters.push_back({{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}});
  splitters.push_back({{"type", "ByteLevel"}, {"use_regex", false}, {"add_prefix_space", false}});
  return {{"model", {{"merges", file["tokenizer.ggml.merges"].json()}, {"ignore_merges", rule.keeps_known_words}}},
          {"normalizer", rule.composes_accents ? Json{{"type", "NFC"}} : Json()},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", splitters}}},
          {"decoder", {{"type", "ByteLevel"}}}};
}

Json sentencepiece_document(const Gguf& file) {
  const auto replace = [](const char* from, const char* to) {
    return Json{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
  };
  Json normalizers = Json::array({replace(" ", "▁")});
  Json decoders = Json::array({replace("▁", " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (file["tokenizer.ggml.add_space_prefix"].flag_or(true)) {
    normalizers.push_back({{"type", "Prepend"}, {"prepend", "▁"}});
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  const Json& scores = per_token(file["tokenizer.ggml.scores"], file["tokenizer.ggml.tokens"].json());
  return {{"model", {{"scores", scores}, {"byte_fallback", true}}},
          {"normalizer", {{"type", "Sequence"}, {"normalizers", normalizers}}},
          {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
}

}  // namespace

Json read_tokenizer_document(const std::filesystem::path& file) {
  if (!Gguf::is_at(file)) {
    Json document = read_json(file);
    if (file.filename() == "tokenizer.json") apply_tokenizer_config(file, document);
    return document;
  }
  const Gguf gguf(file);
  const Field kind = gguf["tokenizer.ggml.model"];
  if (kind.text() != "gpt2" && kind.text() != "llama")
    kind.refuse(fmt::format("is {:?}; supported are gpt2 (byte-level) and llama (SentencePiece)", kind.text()));
  Json document = kind.text() == "gpt2" ? byte_level_document(gguf) : sentencepiece_document(gguf);
  const GgufTokens roles(gguf);
  add_vocabulary(gguf, roles, document);
  if (const std::optional<TokenId> bos = roles.id_of("bos"); bos && roles.adds_bos()) add_leading_token(*bos, document);
  return document;
}

std::filesystem::path tokenizer_file(const std::filesystem::path& model) {
  return is_directory(model) ? model / "tokenizer.json" : model;
}

}  // namespace kvpress::detail
