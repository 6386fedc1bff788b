#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.hpp"

namespace kvpress::detail {

/// The parts of a "Sequence" whose members stand under `key`, or the part itself. At most 64.
std::vector<Field> sequence_parts(const Field& part, std::string_view key);
[[noreturn]] void refuse_part(const Field& part);

/// How GPT-2 cuts text into words, which is a byte-level tokenizer's default.
constexpr std::string_view gpt2_word_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// The printable character that stands for each byte in a byte-level vocabulary.
char32_t byte_letter(unsigned char byte);

/// The "normalizer" and "pre_tokenizer" of a tokenizer.json.
class WordSplitter {
 public:
  /// Where a piece of text stands, which decides whether it gets a space in front.
  enum class Place {
    start,
    after_break,  ///< After an added token or another word.
    within_text,  ///< It goes on where other text was cut off, so it never gets one.
  };

  using Words = std::vector<std::string>;
  using Normalizer = std::function<std::string(std::string_view text, Place place)>;
  using Splitter = std::function<void(std::string_view text, Place place, Words& words)>;

  explicit WordSplitter(const Field& tokenizer);

  std::string normalize(std::string_view text, Place place) const;
  Words split(std::string_view normalized, Place place) const;

 private:
  std::vector<Normalizer> normalizers_;
  std::vector<Splitter> splitters_;
};

}  // namespace kvpress::detail
