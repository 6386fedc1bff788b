#include "text/token_decoder.hpp"

#include <array>
#include <charconv>

#include "text/unicode.hpp"
#include "text/word_splitter.hpp"

namespace kvpress::detail {
namespace {

/// A token with any letter outside the byte alphabet, such as an added one, stands for itself.
std::string letters_to_bytes(const std::string& token) {
  static const auto byte_of = [] {
    std::array<int, 0x144> table{};
    table.fill(-1);
    for (int byte = 0; byte < 256; ++byte) table[byte_letter(byte)] = byte;
    return table;
  }();
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const Character letter = first_character(rest);
    if (letter.code >= byte_of.size() || byte_of[letter.code] < 0) return token;
    bytes += static_cast<char>(byte_of[letter.code]);
    rest.remove_prefix(letter.size);
  }
  return bytes;
}

}  // namespace

TokenDecoder::TokenDecoder(const Field& decoder) {
  if (!decoder) decoder.refuse("is missing");
  bool fused = false;
  for (const Field& part : sequence_parts(decoder, "decoders")) {
    const std::string type = part["type"].text();
    if (type == "ByteLevel") {
      byte_level_ = true;
    } else if (type == "ByteFallback") {
      byte_fallback_ = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Replace") {
      replacements_.emplace_back(part["pattern"]["String"].text(), part["content"].text());
      if (replacements_.back().second.size() > replacements_.back().first.size()) part.refuse("may not lengthen text");
    } else if (type == "Metaspace") {
      replacements_.emplace_back(part["replacement"].text(), " ");
      strips_first_space_ = part["prepend_scheme"].text_or("always") != "never";
    } else if (type == "Strip" && fused && part["content"].text() == " " && part["stop"].integer(0) == 0) {
      strips_first_space_ = part["start"].integer(0, 1) == 1;
    } else {
      refuse_part(part);
    }
  }
}

std::string TokenDecoder::decode(std::string token) const {
  for (const auto& [from, to] : replacements_) token = replace_all(token, from, to);
  if (byte_fallback_ && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
    unsigned char byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
  }
  return byte_level_ ? letters_to_bytes(token) : token;
}

}  // namespace kvpress::detail
