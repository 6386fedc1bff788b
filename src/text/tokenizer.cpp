#include <kvpress/text/tokenizer.hpp>

#include "core/fail.hpp"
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
    detail::TokenDecoder::Piece piece;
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

  detail::Bpe bpe;
  detail::WordSplitter splitter;
  detail::TokenDecoder decoder;
  detail::AddedTokens added_raw;
  detail::AddedTokens added_normalized;
  detail::AddedTokens added_as_written;
  detail::Bpe::Vocabulary added_ids;
  std::vector<Entry> entries;
  std::vector<TokenId> leading;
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
    if (token != nullptr) found.push_back({offset, size, parts_->entries[token->id].special});
  }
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
  return parts_->entries[token].piece.bytes;
}

std::span<const TokenId> Tokenizer::leading_tokens() const { return parts_->leading; }

std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  const auto added = parts_->added_ids.find(token);
  return added != parts_->added_ids.end() ? added->second : parts_->bpe.find(token);
}

int64_t Tokenizer::size() const { return std::ssize(parts_->entries); }

std::string TextStream::push(TokenId token) {
  if (token < 0 || token >= tokenizer_.size()) return "";
  const auto& [piece, special] = tokenizer_.parts_->entries[token];
  if ((special && !keep_special_) || piece.bytes.empty()) return "";
  std::string text = piece.is_fallback != holds_fallback_ ? release(false) : "";
  holds_fallback_ = piece.is_fallback;
  held_ += piece.bytes;
  return holds_fallback_ ? text : text + release(true);
}

std::string TextStream::finish() { return release(false); }

std::string TextStream::release(bool more_may_come) {
  const bool spoiled = holds_fallback_ && detail::find_invalid_utf8(held_) != std::string::npos;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const auto character =
        spoiled ? detail::Character{detail::Character::invalid, 0, 1} : detail::first_character(rest);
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
