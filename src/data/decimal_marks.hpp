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

/// Notices references such as "8,5", which count as two numbers, among others that do not rule out decimal commas.
class CommaDoubt {
 public:
  void add(std::string_view reference, const std::string& place);
  /// Empty if there is no doubt.
  std::string warning() const { return is_ruled_out_ ? "" : first_; }

 private:
  std::string first_;
  bool is_ruled_out_ = false;
};

}  // namespace kvpress::detail
