#pragma once

#include <span>

#include "data/records.hpp"

namespace kvpress::detail {

/// Rewrites the decimal commas in one file's references and MedCalc limits as points. One cell cannot tell whether
/// "8,5" is one number or two, so the file's separator and its other cells decide. Throws where they leave a doubt,
/// and for a spreadsheet's error in such a cell. NaN becomes blank.
void settle_decimal_marks(std::span<Record> records);

/// The field in which a record keeps the first text of the cells that were rewritten, by their column.
constexpr const char* as_written_field = "cells_as_written";
/// The cell among `fields` that was rewritten from `written`, or null.
const Json* cell_written_as(const Json& fields, const Json& written);

/// For a reference such as "8,5", the one number that it may be in place of two. Else empty.
std::string as_decimal(std::string_view reference);
/// Whether a file with this reference writes no decimal commas.
bool rules_out_decimal_commas(std::string_view reference);
/// Whether the text is a number such as "1,234" or "1.234", whose mark only other numbers can explain.
bool may_have_thousands(std::string_view text);

}  // namespace kvpress::detail
