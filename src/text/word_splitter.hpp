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

/// The printable character that stands for each byte in a byte-level vocabulary.
char32_t byte_letter(unsigned char byte);

/// The "normalizer" and "pre_tokenizer" of a tokenizer.json.
class WordSplitter {
 public:
  using Words = std::vector<std::string>;
  using Normalizer = std::function<std::string(std::string_view)>;
  using Splitter = std::function<void(std::string_view text, bool starts_input, Words& words)>;

  explicit WordSplitter(const Field& tokenizer);

  std::string normalize(std::string_view text) const;
  Words split(std::string_view normalized, bool starts_input) const;

 private:
  std::vector<Normalizer> normalizers_;
  std::vector<Splitter> splitters_;
};

}  // namespace kvpress::detail
