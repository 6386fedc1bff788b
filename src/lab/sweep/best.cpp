#include "store/stored_specs.hpp"
#include "sweep/report.hpp"

namespace kvpress::detail {
namespace {

/// Graders that look for words give about this much to any fluent text.
constexpr double least_chance = 0.05;
/// Slack and bookkeeping alone make caches with the same entries differ by about this much.
constexpr double same_size = 1.05;

bool is_above_chance(const Result& result) {
  const double guessing = result.mean([](const Outcome& outcome) { return outcome.item->chance; });
  return result.is_text() || result.score().low > std::max(guessing, least_chance);
}

/// One that is as small, or a random press that was asked for the same size.
bool is_rival(const VariantResult& other, const VariantResult& own) {
  const auto size_asked = [](const Variant& one) {
    return std::tie(one.compression_ratio, one.budget, one.cache_dtype);
  };
  if (other.variant.key() == own.variant.key()) return false;
  const bool is_own_control = (own.variant.compression_ratio || own.variant.budget) &&
                              size_asked(other.variant) == size_asked(own.variant) &&
                              is_random_control(other.variant.spec);
  return is_own_control || other.mean(&Outcome::cache_bytes) <= same_size * own.mean(&Outcome::cache_bytes);
}

}  // namespace

void mark_best(std::span<VariantResult> results) {
  for (VariantResult& own : results) {
    const auto is_beaten = [&](const VariantResult& other) { return own.is_clearly_better(other); };
    const auto stands_in_way = [&](const VariantResult& other) { return is_rival(other, own) && !is_beaten(other); };
    own.is_best = !is_random_control(own.variant.spec) && is_above_chance(own) &&
                  std::ranges::any_of(results, is_beaten) && std::ranges::none_of(results, stands_in_way);
  }
}

}  // namespace kvpress::detail
