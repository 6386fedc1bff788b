#pragma once

#include "grading/reply.hpp"

namespace kvpress::detail::math {

/// `reference` is an answer, or a worked solution that has it in a box or after GSM8K's "####".
Comparison compare(std::string_view reference, const Reply& reply);

}  // namespace kvpress::detail::math
