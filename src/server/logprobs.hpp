#pragma once

#include <kvpress/text/tokenizer.hpp>

#include "server/errors.hpp"
#include "server/mailbox.hpp"

// The two forms in which OpenAI's API gives log-probabilities. A NaN stands for none, as a prompt's first token has.
namespace kvpress::server {

OrderedJson chat_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> tokens);

/// `text_offset` is where the first token starts, in characters, and is moved past the last.
OrderedJson completion_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> tokens, int64_t& text_offset);

}  // namespace kvpress::server
