#include "text/word_splitter.hpp"

#include "core/fail.hpp"
#include "text/regex.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using Words = WordSplitter::Words;
using Place = WordSplitter::Place;

/// Parts may replace text with longer text, so a chain of them could grow it without end.
void check_growth(size_t before, size_t after) {
  if (after > 32 * before + 1024) fail("the tokenizer makes the text more than 32 times as long");
}

std::string short_text(const Field& field) {
  if (field.text().size() > 64) field.refuse("is longer than 64 bytes");
  return field.text();
}

Regex read_pattern(const Field& pattern) {
  return pattern["String"] ? Regex::literal(pattern["String"].text()) : Regex(pattern["Regex"].text());
}

WordSplitter::Normalizer read_normalizer(const Field& part) {
  const std::string type = part["type"].text();
  if (type == "NFC" || type == "NFKC") {
    const NormalForm form = type == "NFC" ? NormalForm::nfc : NormalForm::nfkc;
    return [form](std::string_view text, Place) { return normalize_unicode(text, form); };
  }
  if (type == "Prepend") {
    return [prefix = short_text(part["prepend"])](std::string_view text, Place place) {
      return text.empty() || place == Place::within_text ? std::string(text) : prefix + std::string(text);
    };
  }
  if (type != "Replace") refuse_part(part);
  return [regex = read_pattern(part["pattern"]), content = short_text(part["content"])](std::string_view text, Place) {
    std::string result;
    regex.split(text, [&](std::string_view piece, bool is_match) { result += is_match ? content : piece; });
    return result;
  };
}

enum class Delimiter { removed, isolated, with_previous, with_next, contiguous };

Delimiter read_behavior(const Field& behavior) {
  const std::string& name = behavior.text();
  if (name == "Removed") return Delimiter::removed;
  if (name == "Isolated") return Delimiter::isolated;
  if (name == "MergedWithPrevious") return Delimiter::with_previous;
  if (name == "MergedWithNext") return Delimiter::with_next;
  if (name == "Contiguous") return Delimiter::contiguous;
  behavior.refuse(fmt::format("is {:?}, which is not supported", name));
}

WordSplitter::Splitter split_on(Regex regex, Delimiter delimiter, bool invert = false) {
  return [regex = std::move(regex), delimiter, invert](std::string_view text, Place, Words& words) {
    std::optional<bool> previous;
    regex.split(text, [&](std::string_view piece, bool is_match) {
      const bool current = is_match != invert;
      const bool joins = (delimiter == Delimiter::with_previous && current && previous == false) ||
                         (delimiter == Delimiter::with_next && !current && previous == true) ||
                         (delimiter == Delimiter::contiguous && previous == current);
      if (joins) {
        words.back() += piece;
      } else if (!current || delimiter != Delimiter::removed) {
        words.emplace_back(piece);
      }
      previous = current;
    });
  };
}

WordSplitter::Splitter keep_whole() {
  return [](std::string_view text, Place, Words& words) { words.emplace_back(text); };
}

WordSplitter::Splitter byte_level(const Field& part) {
  return
      [split = part["use_regex"].flag_or(true) ? split_on(Regex(gpt2_word_pattern), Delimiter::isolated) : keep_whole(),
       add_space = part["add_prefix_space"].flag_or(true)](std::string_view text, Place place, Words& words) {
        const bool prepend = add_space && place != Place::within_text && !text.starts_with(' ');
        Words pieces;
        split((prepend ? " " : "") + std::string(text), place, pieces);
        for (const std::string& piece : pieces) {
          std::string& word = words.emplace_back();
          for (const char byte : piece) append_utf8(word, byte_letter(byte));
        }
      };
}

WordSplitter::Splitter metaspace(const Field& part) {
  const std::string mark = short_text(part["replacement"]);
  const std::string scheme =
      part["prepend_scheme"].text_or(part["add_prefix_space"].flag_or(true) ? "always" : "never");
  return [split = part["split"].flag_or(true) ? split_on(Regex::literal(mark), Delimiter::with_next) : keep_whole(),
          mark, scheme](std::string_view text, Place place, Words& words) {
    const std::string marked = replace_all(text, " ", mark);
    const bool wanted = scheme == "always" ? place != Place::within_text : scheme == "first" && place == Place::start;
    split(wanted && !marked.starts_with(mark) ? mark + marked : marked, place, words);
  };
}

WordSplitter::Splitter read_splitter(const Field& part) {
  const std::string type = part["type"].text();
  if (type == "ByteLevel") return byte_level(part);
  if (type == "Metaspace") return metaspace(part);
  if (type == "Digits") {
    return split_on(Regex(R"(\p{N})"),
                    part["individual_digits"].flag_or(false) ? Delimiter::isolated : Delimiter::contiguous);
  }
  if (type != "Split") refuse_part(part);
  return split_on(read_pattern(part["pattern"]), read_behavior(part["behavior"]), part["invert"].flag_or(false));
}

}  // namespace

std::vector<Field> sequence_parts(const Field& part, std::string_view key) {
  if (!part) return {};
  if (part["type"].text() != "Sequence") return {part};
  std::vector<Field> parts;
  for (const Field& member : part[key].items()) {
    for (const Field& inner : sequence_parts(member, key)) parts.push_back(inner);
    if (parts.size() > 64) part.refuse("has more than 64 parts");
  }
  return parts;
}

void refuse_part(const Field& part) {
  part.refuse(fmt::format("is of the unsupported type {:?}", part["type"].text()));
}

char32_t byte_letter(unsigned char byte) {
  if (byte <= 0x20) return 0x100 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 0x121 + (byte - 0x7F);
  return byte == 0xAD ? 0x143 : byte;
}

WordSplitter::WordSplitter(const Field& tokenizer) {
  for (const Field& part : sequence_parts(tokenizer["normalizer"], "normalizers")) {
    normalizers_.push_back(read_normalizer(part));
  }
  for (const Field& part : sequence_parts(tokenizer["pre_tokenizer"], "pretokenizers")) {
    splitters_.push_back(read_splitter(part));
  }
}

std::string WordSplitter::normalize(std::string_view text, Place place) const {
  std::string result(text);
  for (const Normalizer& normalizer : normalizers_) {
    result = normalizer(result, place);
    check_growth(text.size(), result.size());
  }
  return result;
}

Words WordSplitter::split(std::string_view normalized, Place place) const {
  Words words{std::string(normalized)};
  for (const Splitter& splitter : splitters_) {
    Words finer;
    for (size_t i = 0; i < words.size(); ++i) splitter(words[i], i == 0 ? place : Place::after_break, finer);
    words = std::move(finer);
    size_t bytes = 0;
    for (const std::string& word : words) bytes += word.size();
    check_growth(normalized.size(), bytes);
  }
  return words;
}

}  // namespace kvpress::detail
