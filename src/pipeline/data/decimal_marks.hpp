#pragma once

#include <span>

#include "pipeline/data/records.hpp"

namespace kvpress::detail {

/// Rewrites the decimal commas in one file's references and MedCalc limits as points. One cell cannot tell whether
/// "8,5" is one number or two, so the file's separator and its other cells decide. Throws where they leave a doubt,
/// and for a spreadsheet's error in such a cell. NaN becomes blank.
void settle_decimal_marks(std::span<Record> records);

}  // namespace kvpress::detail
