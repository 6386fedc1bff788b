#pragma once

#include "grading/reply.hpp"

namespace kvpress::detail {

/// The number or formula that a reply gives as its answer. Where the problem asks for `one_value`, "5 or 7" outside a
/// box is no list, but two candidates.
Finding final_value(const Reply& reply, bool one_value);

/// The same for an answer in words, such as a name or "no solution".
Finding final_words(const Reply& reply);

}  // namespace kvpress::detail
