#pragma once

#include <array>
#include <kvpress/press/runner.hpp>

// How a press learns which queries a context will meet: the model reads it again, as answers to short requests.
namespace kvpress::fitting {

/// Entries [begin, end) of each head.
struct EntryRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }

  /// As few ranges of about one size as have at most `most` entries.
  std::vector<EntryRange> split(int64_t most) const {
    const int64_t count = (size() + most - 1) / most;
    std::vector<EntryRange> parts;
    for (int64_t i = 0; i < count; ++i) parts.push_back({begin + size() * i / count, begin + size() * (i + 1) / count});
    return parts;
  }
};

/// The entries of a whole context that are not behind every layer's sliding window.
inline EntryRange open_entries(Runner& runner) {
  const int64_t count = std::ssize(runner.tokens());
  int64_t begin = count;
  for (const Layer& layer : runner.layers()) {
    const int64_t expired = layer.first_visible() - (layer.next_position() - count);
    begin = std::min(begin, std::max<int64_t>(0, expired));
  }
  return {begin, count};
}

/// `opening`, `quoted` and `ending` as a user's request, up to where the answer starts.
inline std::vector<TokenId> request_tokens(const PromptInfo& prompt, std::string_view opening,
                                           std::span<const TokenId> quoted = {}, std::string_view ending = {}) {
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

/// Probes that together repeat the tokens of `chunk`. Each is short, so that its queries have the positions that a real
/// question and its answer will have.
inline std::vector<std::vector<TokenId>> rereading_probes(const Runner& runner, EntryRange chunk) {
  constexpr int64_t passage_tokens = 56;
  constexpr int64_t cue_tokens = 6;
  constexpr std::array<std::string_view, 4> openings{"\n\nWhat does the text say after",
                                                     "\n\nQuestion: which words follow", "\n\nGo on briefly from",
                                                     "\n\nAccording to the passage, what about"};
  const std::span<const TokenId> context = runner.tokens();
  // The template's own tokens need no repeating, unless there are no others.
  const int64_t opening = runner.prompt().opening_tokens;
  if (opening < chunk.end) chunk.begin = std::max(chunk.begin, opening);

  std::vector<std::vector<TokenId>> probes;
  for (const auto& [begin, end] : chunk.split(passage_tokens)) {
    const int64_t cue = std::clamp<int64_t>(begin - opening, 0, cue_tokens);
    probes.push_back(request_tokens(runner.prompt(), openings[probes.size() % openings.size()],
                                    context.subspan(begin - cue, cue), "?"));
    probes.back().insert(probes.back().end(), context.begin() + begin, context.begin() + end);
  }
  return probes;
}

}  // namespace kvpress::fitting
