#pragma once

#include "grading/reply.hpp"

// Each gives an empty text if the reply has no answer.
namespace kvpress::detail {

/// The number or formula that a reply gives as its answer.
std::string final_value(const Reply& reply);

/// The same for an answer in words, such as a name or "no solution".
std::string final_words(const Reply& reply);

}  // namespace kvpress::detail
