#include <ATen/ATen.h>

#include <kvpress/press/rereading.hpp>
#include <numbers>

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
  constexpr int64_t piece_tokens = 14;
  constexpr size_t cue_tokens = 4;
  constexpr std::array<std::string_view, 8> openings{"\n\nWhat does the text say about",
                                                     "\n\nQuestion: who, when and where was",
                                                     "\n\nExplain briefly why",
                                                     "\n\nAccording to the passage, how many",
                                                     "\n\nSummarize the part on",
                                                     "\n\nWhich name goes with",
                                                     "\n\nGive a short reply. In what year did",
                                                     "\n\nList the details of"};
  const std::vector<TokenRange> pieces = TokenRange{0, std::ssize(text)}.split(piece_tokens);
  const at::Tensor order = evenly_spread(std::ssize(pieces), std::numbers::phi).argsort(/*stable=*/true);
  const auto piece_at = [&](int64_t place) {
    const TokenRange piece = pieces[order.const_data_ptr<int64_t>()[place]];
    return text.subspan(piece.first, piece.size());
  };
  std::vector<std::vector<TokenId>> probes;
  const int64_t pieces_in_a_probe = std::max<int64_t>(1, passage_tokens / piece_tokens);
  for (const auto [first, end] : TokenRange{0, std::ssize(pieces)}.split(pieces_in_a_probe)) {
    // The request quotes one piece. The answer takes up its end, and goes on with the others.
    const std::span<const TokenId> quoted = piece_at(first);
    std::vector<TokenId> probe = request_tokens(prompt, openings[probes.size() % openings.size()], quoted, "?");
    std::ranges::copy(quoted.last(std::min(cue_tokens, quoted.size())), back_inserter(probe));
    for (int64_t place = first + 1; place < end; ++place) std::ranges::copy(piece_at(place), back_inserter(probe));
    probes.push_back(std::move(probe));
  }
  return probes;
}

at::Tensor evenly_spread(int64_t count, double step) {
  return (at::arange(count, at::kDouble) * step).frac().to(at::kFloat);
}

}  // namespace kvpress::fitting
