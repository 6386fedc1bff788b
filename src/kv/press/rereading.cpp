#include <ATen/ATen.h>

#include <kvpress/press/rereading.hpp>

namespace kvpress::fitting {

TokenRange open_range(Runner& runner) {
  const TokenRange all = runner.range();
  const int64_t first_visible = std::ranges::min(runner.layers(), {}, &Layer::first_visible).first_visible();
  return {std::clamp(first_visible, all.first, all.end), all.end};
}

std::span<const TokenId> text_in(const Runner& runner, TokenRange range) {
  const int64_t start = runner.range().first;
  if (const int64_t text = start + runner.prompt().opening_tokens; text < range.end)
    range.first = std::max(range.first, text);
  return runner.tokens().subspan(range.first - start, range.size());
}

std::vector<TokenId> text_to_reread(const Runner& runner, TokenRange range) {
  const std::span<const TokenId> own = text_in(runner, range);
  const int64_t start = runner.range().first;
  const int64_t opening = runner.prompt().opening_tokens;
  std::vector<TokenId> text = runner.prompt().earlier;
  if (range.first > start + opening)
    std::ranges::copy(runner.tokens().first(range.first - start).subspan(opening), back_inserter(text));
  text.erase(text.begin(), text.end() - std::min(lead_in_tokens, std::ssize(text)));
  text.insert(text.end(), own.begin(), own.end());
  return text;
}

std::vector<TokenId> request_tokens(const PromptInfo& prompt, std::string_view opening, std::span<const TokenId> quoted,
                                    std::string_view ending) {
  const auto encode = [&](std::string_view text) {
    return prompt.encode && !text.empty() ? prompt.encode(text) : std::vector<TokenId>();
  };
  std::vector<TokenId> tokens = encode(opening);
  const auto add = [&](std::span<const TokenId> more) { tokens.insert(tokens.end(), more.begin(), more.end()); };
  add(quoted);
  add(encode(ending));
  add(prompt.closing);
  return tokens;
}

std::vector<std::vector<TokenId>> rereading_probes(const PromptInfo& prompt, std::span<const TokenId> text,
                                                   int64_t passage_tokens) {
  constexpr size_t quoted_tokens = 12;
  constexpr size_t cue_tokens = 4;
  constexpr std::array<std::string_view, 8> openings{"\n\nWhat does the text say about",
                                                     "\n\nQuestion: who, when and where was",
                                                     "\n\nExplain briefly why",
                                                     "\n\nAccording to the passage, how many",
                                                     "\n\nSummarize the part on",
                                                     "\n\nWhich name goes with",
                                                     "\n\nGive a short reply. In what year did",
                                                     "\n\nList the details of"};
  std::vector<std::vector<TokenId>> probes;
  for (const auto [first, end] : TokenRange{0, std::ssize(text)}.split(passage_tokens)) {
    const std::span<const TokenId> passage = text.first(end).subspan(std::max<int64_t>(0, first - lead_in_tokens));
    // The request quotes its start. The answer takes up the end of that, and goes on.
    const std::span<const TokenId> quoted = passage.first(std::min(quoted_tokens, passage.size()));
    std::vector<TokenId> probe = request_tokens(prompt, openings[probes.size() % openings.size()], quoted, "?");
    std::ranges::copy(passage.subspan(quoted.size() - std::min(cue_tokens, quoted.size())), back_inserter(probe));
    probes.push_back(std::move(probe));
  }
  return probes;
}

at::Tensor evenly_spread(int64_t count, double step) {
  return (at::arange(count, at::kDouble) * step).frac().to(at::kFloat);
}

}  // namespace kvpress::fitting
