#pragma once

#include <kvpress/press/runner.hpp>

// How a press learns which queries a context will meet: the model reads it again, as answers to short requests.
namespace kvpress::fitting {

/// A query reaches the token that it is to copy only after so many have shown the place. A token without that lead-in
/// would look as if nobody needed it.
constexpr int64_t lead_in_tokens = 6;

/// The positions of Runner::tokens() that are not behind every layer's sliding window.
TokenRange open_range(Runner& runner);

/// Those of Runner::tokens() in `range`, without the template's own unless there are no others.
std::span<const TokenId> text_in(const Runner& runner, TokenRange range);

/// text_in() with the few tokens that lead up to it, for rereading_probes().
std::vector<TokenId> text_to_reread(const Runner& runner, TokenRange range);

/// `opening`, `quoted` and `ending` as a user's request, up to where the answer starts.
std::vector<TokenId> request_tokens(const PromptInfo& prompt, std::string_view opening,
                                    std::span<const TokenId> quoted = {}, std::string_view ending = {});

/// Probes that together repeat `text`, about `passage_tokens` in each. They are short, so that their queries have the
/// positions that a real question and its answer will have. They overlap, so that every token is looked for by one that
/// has found its place.
std::vector<std::vector<TokenId>> rereading_probes(const PromptInfo& prompt, std::span<const TokenId> text,
                                                   int64_t passage_tokens = 56);

/// Float32 [count], on the CPU: the fractions of an irrational `step`'s multiples, which need no seed.
at::Tensor evenly_spread(int64_t count, double step);

}  // namespace kvpress::fitting
