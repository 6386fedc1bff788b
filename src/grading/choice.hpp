#pragma once

#include "grading/reply.hpp"

namespace kvpress::detail {

/// The capital letter that a response to a multiple-choice question picks. Empty if it picks none, or several.
std::string choice_in(std::string_view response);
std::string choice_in(const Reply& reply);

}  // namespace kvpress::detail
