#include "grading/graders.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <vector>

#include "text/regex.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

std::vector<std::string> counted_words(std::string_view text, bool counts_articles = false) {
  // SQuAD takes all of ASCII's signs for punctuation.
  static const Regex punctuation(R"([\p{P}$+<=>^`|~])");
  static const Regex word(fmt::format(
      R"((?=[{0}])\X|[^ {0}]++)",
      R"(\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\x{30FC}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar})"));
  std::string bare;
  punctuation.split(fold_text(text), [&](std::string_view piece, bool is_match) { bare += is_match ? "" : piece; });
  std::vector<std::string> words;
  word.split(bare, [&](std::string_view piece, bool is_match) {
    const bool is_article = piece == "a" || piece == "an" || piece == "the";
    if (is_match && (counts_articles || !is_article)) words.emplace_back(piece);
  });
  return words;
}

double f1_of_sorted(const std::vector<std::string>& answer, const std::vector<std::string>& reference) {
  std::vector<std::string_view> common;
  std::ranges::set_intersection(answer, reference, std::back_inserter(common));
  return 2 * static_cast<double>(common.size()) / static_cast<double>(answer.size() + reference.size());
}

/// For a reference such as "A" or "%", of which no word counts, and which an empty answer must not match.
bool equals_wordless(std::string_view reference, std::string_view answer) {
  const std::vector<std::string> articles = counted_words(reference, /*counts_articles=*/true);
  if (articles.empty()) return trim(fold_text(reference)) == trim(fold_text(answer));
  return articles == counted_words(answer, /*counts_articles=*/true);
}

}  // namespace

Overlap overlap_with(std::span<const std::string> references, std::string_view answer) {
  const std::vector<std::string> words = counted_words(answer);
  std::vector<std::string> sorted = words;
  std::ranges::sort(sorted);
  Overlap best;
  for (const std::string& reference : references) {
    std::vector<std::string> wanted = counted_words(reference);
    if (wanted.empty()) {
      if (equals_wordless(reference, answer)) return {.exact_match = 1, .f1 = 1};
      continue;
    }
    if (wanted == words) best.exact_match = 1;
    std::ranges::sort(wanted);
    best.f1 = std::max(best.f1, f1_of_sorted(sorted, wanted));
  }
  return best;
}

}  // namespace kvpress::detail
