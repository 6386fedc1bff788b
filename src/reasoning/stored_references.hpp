#pragma once

#include <kvpress/reasoning/files.hpp>

namespace kvpress::detail {

/// Rows of kvpress 0.1 and of other tools hold their references as the data file had them. This reads those of one
/// run together, as read_problems() would, and returns a warning for each doubt that remains. A row whose right choice
/// is not known loses its reference.
std::vector<std::string> settle_stored_references(std::span<reasoning::Row* const> rows);

}  // namespace kvpress::detail
