#include <kvpress/text/tokenizer.hpp>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "text/added_tokens.hpp"
#include "text/bpe.hpp"
#include "text/token_decoder.hpp"
#include "text/tokenizer_document.hpp"
#include "text/word_splitter.hpp"

namespace kvpress {

using detail::Field;
using Place = detail::WordSplitter::Place;

struct Tokenizer::Parts {
  struct Entry {
    std::string bytes;
    bool special = false;
  };

  explicit Parts(const Field& file) : bpe(file["model"]), splitter(file), decoder(file["decoder"]) {
    for (const auto& [token, id] : bpe.vocabulary()) set_entry(id, token, false);
    if (file["post_processor"]) read_leading_tokens(file["post_processor"]);
    if (!file["added_tokens"]) return;
    for (const Field& token : file["added_tokens"].items()) add_token(token);
  }

  void read_leading_tokens(const Field& post_processor) {
    for (const Field& part : detail::sequence_parts(post_processor, "processors")) {
      if (part["type"].text() != "TemplateProcessing") continue;
      for (const Field& piece : part["single"].items()) {
        if (!piece["SpecialToken"]) break;
        for (const Field& id : part["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"].items())
          leading.push_back(static_cast<TokenId>(id.integer(0, detail::max_token_id)));
      }
    }
  }

  void set_entry(TokenId id, const std::string& token, bool special) {
    if (id >= std::ssize(entries)) entries.resize(id + 1);
    entries[id] = {decoder.decode(token), special};
  }

  void add_token(const Field& token) {
    const auto id = static_cast<TokenId>(token["id"].integer(0, detail::max_token_id));
    const std::string& content = token["content"].text();
    if (content.size() > 1024) token["content"].refuse("is longer than 1,024 bytes");
    if (token["single_word"].flag_or(false)) token["single_word"].refuse("is not supported");
    const bool special = token["special"].flag_or(false);
    const bool normalized = token["normalized"].flag_or(!special);
    const std::string spelling = normalized ? splitter.normalize(content, Place::after_break) : content;
    (normalized ? added_normalized : added_raw)
        .add(spelling, {id, token["lstrip"].flag_or(false), token["rstrip"].flag_or(false)});
    added_as_written.add(content, {.id = id});
    added_ids[content] = id;
    if (token["lstrip"].flag_or(false)) strips_digest += detail::mix(id, 0);
    if (token["rstrip"].flag_or(false)) strips_digest += detail::mix(id, 1);
    set_entry(id, spelling, special);
  }

  std::vector<TokenId> encode(std::string_view text, Place start) const {
    if (const size_t at = detail::find_invalid_utf8(text); at != text.npos) {
      detail::fail("the text is not valid UTF-8 at byte {}", at);
    }
    const auto place_at = [&](size_t offset) { return offset == 0 ? start : Place::after_break; };
    std::vector<TokenId> tokens;
    added_raw.split(text, tokens, [&](std::string_view raw, size_t raw_offset) {
      const std::string normalized = splitter.normalize(raw, place_at(raw_offset));
      added_normalized.split(normalized, tokens, [&](std::string_view plain, size_t offset) {
        for (const std::string& word : splitter.split(plain, place_at(raw_offset + offset))) bpe.encode(word, tokens);
      });
    });
    return tokens;
  }

  /// It goes character by character, so that a match can be traced back.
  void add_normalized_matches(std::string_view text, std::vector<AddedToken>& found) const {
    if (added_normalized.is_empty() || detail::find_invalid_utf8(text) != text.npos ||
        splitter.normalize(text, Place::within_text) == text)
      return;
    std::unordered_map<std::string_view, std::string> forms;
    std::string normalized;
    std::vector<std::string_view> origins;  // For each of its bytes
    for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(detail::first_character(rest).size)) {
      const std::string_view character = rest.substr(0, detail::first_character(rest).size);
      const auto [form, is_new] = forms.try_emplace(character);
      if (is_new) form->second = splitter.normalize(character, Place::within_text);
      normalized += form->second;
      origins.resize(normalized.size(), character);
    }
    for (size_t at = 0; at < normalized.size(); ++at) {
      const auto [token, size] = added_normalized.longest_match(std::string_view(normalized).substr(at));
      if (token == nullptr) continue;
      const std::string_view spelled(origins[at].begin(), origins[at + size - 1].end());
      found.push_back({static_cast<size_t>(spelled.begin() - text.begin()), spelled.size(), token->id});
    }
  }

  detail::Bpe bpe;
  detail::WordSplitter splitter;
  detail::TokenDecoder decoder;
  detail::AddedTokens added_raw;
  detail::AddedTokens added_normalized;
  detail::AddedTokens added_as_written;
  detail::Bpe::Vocabulary added_ids;
  std::vector<Entry> entries;
  std::vector<TokenId> leading;
  uint64_t strips_digest = 0;  ///< Of the tokens that swallow the white space beside them
};

Tokenizer Tokenizer::load(const std::filesystem::path& file) {
  const detail::Json document = detail::read_tokenizer_document(file);
  return Tokenizer(std::make_shared<const Parts>(Field(document, file.string())));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text) const { return parts_->encode(text, Place::start); }

std::vector<TokenId> Tokenizer::encode_continuation(std::string_view text) const {
  return parts_->encode(text, Place::within_text);
}

std::vector<Tokenizer::AddedToken> Tokenizer::added_tokens_in(std::string_view text) const {
  std::vector<AddedToken> found;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    const auto [token, size] = parts_->added_as_written.longest_match(text.substr(offset));
    if (token != nullptr) found.push_back({offset, size, token->id});
  }
  parts_->add_normalized_matches(text, found);
  std::ranges::stable_sort(found, {}, &AddedToken::offset);
  found.erase(
      std::ranges::unique(found, {}, [](const AddedToken& token) { return std::pair(token.offset, token.id); }).begin(),
      found.end());
  return found;
}

std::string Tokenizer::decode(std::span<const TokenId> tokens, bool keep_special) const {
  TextStream stream(*this, keep_special);
  std::string text;
  for (const TokenId token : tokens) text += stream.push(token);
  return text += stream.finish();
}

std::string_view Tokenizer::bytes_of(TokenId token) const {
  if (token < 0 || token >= size()) return {};
  return parts_->entries[token].bytes;
}

bool Tokenizer::is_special(TokenId token) const {
  return token >= 0 && token < size() && parts_->entries[token].special;
}

std::span<const TokenId> Tokenizer::leading_tokens() const { return parts_->leading; }

std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  const auto added = parts_->added_ids.find(token);
  return added != parts_->added_ids.end() ? added->second : parts_->bpe.find(token);
}

int64_t Tokenizer::size() const { return std::ssize(parts_->entries); }

/// Saved caches hold it, so it may not change.
uint64_t Tokenizer::digest() const {
  constexpr std::string_view sample =
      "It's  12345.67 km,\tand I'VE 0x1F_camelCase();\r\n\n   e\u0301 \u00E9 \uFB01 \uFF21 \u5317\u4EAC \U0001F30A !? ";
  uint64_t state = parts_->bpe.merges_digest() + parts_->strips_digest;
  for (const Parts::Entry& entry : parts_->entries) state = detail::digest(state, entry.bytes);
  for (const TokenId token : encode(sample)) state = detail::mix(state, token);
  return state;
}

std::string TextStream::push(TokenId token) {
  if (token < 0 || token >= tokenizer_.size()) return "";
  const auto& [bytes, special] = tokenizer_.parts_->entries[token];
  if (special && !keep_special_) return "";
  held_ += bytes;
  return release(true);
}

std::string TextStream::finish() { return release(false); }

std::string TextStream::release(bool more_may_come) {
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const detail::Character character = detail::first_character(rest);
    if (character.status == detail::Character::incomplete && more_may_come) break;
    text +=
        character.status == detail::Character::valid ? rest.substr(0, character.size) : detail::replacement_character;
    rest.remove_prefix(character.size);
  }
  held_ = std::string(rest);
  if (!started_ && !text.empty()) {
    started_ = true;
    if (tokenizer_.parts_->decoder.strips_first_space() && text[0] == ' ') text.erase(0, 1);
  }
  return text;
}

}  // namespace kvpress
