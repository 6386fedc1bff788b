#pragma once

#include <span>
#include <string>
#include <string_view>

#include "pipeline/data/records.hpp"

namespace kvpress::detail {

/// RULER's measure, without case: whether any of `answers` is in the response for a qa task, else the share that is.
double substring_score(std::string_view task, std::span<const std::string> answers, std::string_view response);

/// From 0 to 1, for a response in free text to the data row `input`.
double text_score(const Record& input, std::span<const std::string> answers, std::string_view response);

}  // namespace kvpress::detail
