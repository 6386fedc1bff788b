#pragma once

#include "grading/reply.hpp"

namespace kvpress::detail {

/// The capital letter that a response to a multiple-choice question picks. One that picks several has picked none.
Finding choice_in(const Reply& reply);

}  // namespace kvpress::detail
