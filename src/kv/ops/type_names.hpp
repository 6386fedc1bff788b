#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <kvpress/ops/row_format.hpp>
#include <optional>
#include <string>
#include <string_view>

// How flags, configs and stored files spell the types of weights and caches.
namespace kvpress::detail {

struct NamedType {
  std::string_view name;
  RowType row_type;
  std::optional<c10::ScalarType> float_type;  ///< Empty for a quantized type, which only a cache can have.
};

inline constexpr std::array named_types{
    NamedType{"int8", RowType::int8, std::nullopt},      NamedType{"int4", RowType::int4, std::nullopt},
    NamedType{"int3", RowType::int3, std::nullopt},      NamedType{"int2", RowType::int2, std::nullopt},
    NamedType{"float32", RowType::float32, c10::kFloat}, NamedType{"bfloat16", RowType::bfloat16, c10::kBFloat16},
    NamedType{"float16", RowType::float16, c10::kHalf}};

std::string_view name_of(RowType type);
/// Throws for any type but float32, bfloat16 and float16.
std::string_view name_of(c10::ScalarType type);

/// The types of a cache's keys and values. Its name is their common one, or has their bits, as in "k4v2".
struct CacheType {
  RowType keys = RowType::float32;
  RowType values = keys;

  bool operator==(const CacheType&) const = default;
};

std::string name_of(CacheType type);

std::optional<CacheType> cache_type_named(std::string_view name);
std::optional<RowType> row_type_named(std::string_view name);
std::optional<c10::ScalarType> float_type_named(std::string_view name);

}  // namespace kvpress::detail
