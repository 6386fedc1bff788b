#pragma once

#include "grading/reply.hpp"

namespace kvpress::detail::math {

struct Comparison {
  std::string wanted;
  std::string given;
  bool is_right = false;
};

/// `reference` is an answer, or a worked solution that has it in a box or after GSM8K's "####".
Comparison compare(std::string_view reference, const Reply& reply);
inline bool is_right(std::string_view reference, const Reply& reply) { return compare(reference, reply).is_right; }

}  // namespace kvpress::detail::math
