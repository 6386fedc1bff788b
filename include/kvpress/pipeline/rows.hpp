#pragma once

// Forwards to a moved header.
#include <kvpress/reasoning/files.hpp>

namespace kvpress {

using reasoning::Rank;
using reasoning::read_problems;
using reasoning::read_traces;
using reasoning::Row;
using reasoning::RowFile;

}  // namespace kvpress
