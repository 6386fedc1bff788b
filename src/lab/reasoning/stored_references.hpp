#pragma once

#include <kvpress/reasoning/files.hpp>
#include <map>

namespace kvpress::detail {

/// What stays in doubt about the references of stored rows.
struct StoredDoubts {
  std::vector<std::string> warnings;
  std::map<size_t, reasoning::Row> other_readings;  ///< By the row's place: the row as it may also be meant
};

/// Rows of kvpress 0.1 and of other tools hold their references as the data file had them. This reads those of one
/// run together, as read_problems() would. Where that would refuse them, a row loses its reference or gets a second
/// reading, since a finished run must still be scored. Another tool's rows with two readings are refused.
StoredDoubts settle_stored_references(std::span<reasoning::Row* const> rows);

}  // namespace kvpress::detail
