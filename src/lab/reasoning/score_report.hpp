#pragma once

#include "reasoning/scores.hpp"
#include "report/table.hpp"
#include "store/inputs.hpp"

namespace kvpress::detail {

ResultTable score_table(std::span<const GroupScore> scores);

/// Writes the page, its first chart, and each row's grade. Returns the page. Writes nothing if one of them is an input.
std::filesystem::path write_score_report(std::span<const GroupScore> scores, const std::filesystem::path& folder,
                                         const Inputs& inputs);

/// Whether write_score_report() would give a file this name.
bool is_score_report(const std::filesystem::path& file);

}  // namespace kvpress::detail
