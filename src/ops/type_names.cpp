#include "ops/type_names.hpp"

#include <algorithm>
#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"

namespace kvpress::detail {

std::string_view name_of(RowType type) {
  const auto* const found = std::ranges::find(named_types, type, &NamedType::row_type);
  if (found == named_types.end()) fail("the row type {} has no name", static_cast<int>(type));
  return found->name;
}

std::string_view name_of(c10::ScalarType type) { return name_of(ops::row_type(type)); }

std::optional<RowType> row_type_named(std::string_view name) {
  const auto* const found = std::ranges::find(named_types, name, &NamedType::name);
  return found == named_types.end() ? std::nullopt : std::optional(found->row_type);
}

std::optional<c10::ScalarType> float_type_named(std::string_view name) {
  const auto* const found = std::ranges::find(named_types, name, &NamedType::name);
  return found == named_types.end() ? std::nullopt : found->float_type;
}

}  // namespace kvpress::detail
