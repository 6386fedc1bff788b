#pragma once

#include <kvpress/session/session.hpp>

#include "session/fed_tokens.hpp"

// LongRoPE gives all tokens of a long sequence other angles than those of a short one. So the whole prompt chooses the
// range, and a sequence that outgrows the short one is computed again, as in transformers.
namespace kvpress::detail {

/// Says that the next tokens start a span, and how they would have to be fed again.
void note_span_start(Session& session, int64_t opening_tokens = 0, int64_t chunk = 0);

bool is_in_long_range(const Session& session);

/// Whether a sequence of `length` tokens needs the long range, which `session` is not in.
bool outgrows_range(const Session& session, int64_t length);

/// What a decoding press has evicted, only all its steps could choose again. Such a cache has its keys turned instead.
bool has_evicted_by_steps(const Session& session);

/// What `session` holds, if that could be fed again in the long range.
std::optional<std::vector<FedTokens::Span>> spans_to_feed_again(const Session& session);

/// Like `session`, but empty and in the long range.
Session in_long_range(const Session& session);

/// For a session whose prompt has `more_tokens` to come. If they take it into the long range, it starts over there, and
/// the result is what it held, to be fed first.
std::vector<FedTokens::Span> choose_rope_range(Session& session, int64_t more_tokens);

}  // namespace kvpress::detail
