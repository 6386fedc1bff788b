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

std::string name_of(CacheType type) {
  if (type.keys == type.values) return std::string(name_of(type.keys));
  return fmt::format("k{}v{}", RowFormat{type.keys}.bits(), RowFormat{type.values}.bits());
}

std::optional<CacheType> cache_type_named(std::string_view name) {
  if (const std::optional<RowType> common = row_type_named(name)) return CacheType{*common};
  if (name.size() != 4 || name[0] != 'k' || name[2] != 'v') return std::nullopt;
  const std::optional<RowType> keys = row_type_named(fmt::format("int{}", name[1]));
  const std::optional<RowType> values = row_type_named(fmt::format("int{}", name[3]));
  return keys && values ? std::optional(CacheType{*keys, *values}) : std::nullopt;
}

std::optional<RowType> row_type_named(std::string_view name) {
  const auto* const found = std::ranges::find(named_types, name, &NamedType::name);
  return found == named_types.end() ? std::nullopt : std::optional(found->row_type);
}

std::optional<c10::ScalarType> float_type_named(std::string_view name) {
  const auto* const found = std::ranges::find(named_types, name, &NamedType::name);
  return found == named_types.end() ? std::nullopt : found->float_type;
}

}  // namespace kvpress::detail
