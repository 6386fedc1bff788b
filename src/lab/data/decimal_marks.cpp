#include "data/decimal_marks.hpp"

#include <array>
#include <set>

#include "core/fail.hpp"
#include "data/words.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

enum class Notation {
  comma_or_thousands,  // 1,234
  point_or_thousands,  // 1.234
  decimal_comma,       // 8,5 or 1.234,5
  decimal_point,       // 8.5 or 1,234.5
  whole,               // 41
  blank,
  other
};

struct Cell {
  Record* record;
  std::string_view column;
  std::string* text;
  bool is_medcalc;  ///< So it is never a list.
  Notation form;
  std::string written;
};

Notation form_of(std::string_view text) {
  static const std::array forms{
      std::pair{Notation::comma_or_thousands, Regex(R"(^[-+]?[1-9]\d{0,2},\d{3}$)")},
      std::pair{Notation::point_or_thousands, Regex(R"(^[-+]?[1-9]\d{0,2}(\.\d{3})+$)")},
      std::pair{Notation::decimal_comma, Regex(R"(^[-+]?(\d+|\d{1,3}([.\p{Zs}]\d{3})+),\d+([eE][-+]?\d+)?$)")},
      std::pair{Notation::decimal_point, Regex(R"(^[-+]?(\d*|\d{1,3}([,\p{Zs}]\d{3})+)\.\d+([eE][-+]?\d+)?$)")},
      std::pair{Notation::whole, Regex(R"(^[-+]?(\d+|\d{1,3}([,\p{Zs}]\d{3})+)$)")}};
  constexpr size_t longest_number = 100;
  if (text.empty()) return Notation::blank;
  if (text.size() > longest_number) return Notation::other;
  for (const auto& [form, pattern] : forms) {
    if (is_all(pattern, trim(text))) return form;
  }
  return Notation::other;
}

bool is_limit(std::string_view key) { return key == "lowerlimit" || key == "upperlimit"; }

/// JSON has numbers of its own, so its texts are taken as they are, apart from MedCalc's.
std::vector<Cell> reference_cells(std::span<Record> records) {
  static const std::set<std::string> references{"answer", "answers", "outputs", "gt"};
  static const Regex spreadsheet_error(R"(^#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)$)");
  static const Regex full_width(R"(^[-.0-9\x{FF0D}\x{FF0E}\x{FF10}-\x{FF19}]+$)");
  std::vector<Cell> cells;
  for (Record& record : records) {
    for (auto& [column, value] : record.fields.get_ref<Json::object_t&>()) {
      const std::string key = column_key(column);
      const bool is_medcalc = is_limit(key) || key == "groundtruthanswer";
      if (!value.is_string() || !(is_medcalc || (record.separator != '\0' && references.contains(key)))) continue;
      auto& text = value.get_ref<std::string&>();
      if (is_all(spreadsheet_error, text)) fail("{}: {} is the spreadsheet error {}", record.place, column, text);
      std::string written = text;
      if (text == "NaN" || text == "nan") text.clear();  // As pandas and numpy write a missing value
      if (is_all(full_width, text)) text = fold_text(text);
      cells.push_back({.record = &record,
                       .column = column,
                       .text = &text,
                       .is_medcalc = is_medcalc,
                       .form = form_of(text),
                       .written = std::move(written)});
    }
  }
  return cells;
}

std::string without(std::string_view text, char thousands_mark) {
  std::string digits = fold_text(text);
  std::erase_if(digits, [&](char c) { return c == thousands_mark || c == ' '; });
  return digits;
}

std::string with_decimal_point(std::string_view text) { return replace_all(without(text, '.'), ",", "."); }

[[noreturn]] void refuse(const Cell& cell, std::string_view one_reading, std::string_view another) {
  fail("{}: {} is {:?}, which may mean {:?} or {:?}; write it as one of these, and all decimals with a point",
       cell.record->place, cell.column, *cell.text, one_reading, another);
}

}  // namespace

void settle_decimal_marks(std::span<Record> records) {
  const std::vector<Cell> cells = reference_cells(records);
  const auto has = [&](Notation form) { return std::ranges::find(cells, form, &Cell::form) != cells.end(); };
  const bool has_points = has(Notation::decimal_point);
  const bool has_commas = has(Notation::decimal_comma);
  const bool only_numbers = !has(Notation::other);

  for (const Cell& cell : cells) {
    std::string& text = *cell.text;
    // Spreadsheets write semicolons where the comma is the decimal mark.
    const bool semicolons = cell.record->separator == ';';
    const bool commas_are_decimal = has_commas && (cell.is_medcalc || semicolons);
    if (cell.form == Notation::decimal_comma) {
      if (cell.is_medcalc || (semicolons && only_numbers && !has_points)) {
        text = with_decimal_point(text);
      } else if (semicolons) {
        refuse(cell, with_decimal_point(text), replace_all(text, ",", ", "));
      }
    } else if (cell.form == Notation::comma_or_thousands && (commas_are_decimal || (semicolons && !has_points))) {
      // MedCalc's limits often have three decimals, and one program wrote them all.
      if (!cell.is_medcalc || !has_commas || has_points) refuse(cell, with_decimal_point(text), without(text, ','));
      text = with_decimal_point(text);
    } else if (cell.form == Notation::point_or_thousands && commas_are_decimal) {
      refuse(cell, text, without(text, '.'));
    } else if (cell.form != Notation::other && is_limit(column_key(cell.column))) {
      text = without(text, ',');
    }
    if (text == cell.written) continue;
    Json& as_written = cell.record->fields[as_written_field];
    if (!as_written.is_object()) as_written = Json::object();
    as_written[cell.column] = cell.written;
  }
}

const Json* cell_written_as(const Json& fields, const Json& written) {
  if (!fields.contains(as_written_field)) return nullptr;
  for (const auto& cell : fields.at(as_written_field).items()) {
    if (cell.value() == written && fields.contains(cell.key())) return &fields.at(cell.key());
  }
  return nullptr;
}

std::string as_decimal(std::string_view reference) {
  return form_of(reference) == Notation::decimal_comma ? with_decimal_point(reference) : "";
}

bool rules_out_decimal_commas(std::string_view reference) {
  // Sets that are written in LaTeX have lists among their answers.
  return form_of(reference) == Notation::decimal_point || contains(reference, "\\");
}

bool may_have_thousands(std::string_view text) {
  return form_of(text) == Notation::comma_or_thousands || form_of(text) == Notation::point_or_thousands;
}

}  // namespace kvpress::detail
