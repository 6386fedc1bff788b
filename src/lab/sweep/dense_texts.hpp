#pragma once

#include "sweep/tasks.hpp"

namespace kvpress::detail {

/// Questions about texts in which nearly every token matters: a tool's records, settings, a log and a table, in turn.
/// Each asks for a value that must be copied exactly, and several share a text.
std::vector<Sample> dense_samples(const Pipeline& pipeline, const TaskOptions& options);

}  // namespace kvpress::detail
