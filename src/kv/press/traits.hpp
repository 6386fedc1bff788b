#pragma once

#include <kvpress/press/base_press.hpp>

namespace kvpress::detail {

/// Renumbered keys have their offsets in float32, which counts exactly up to here.
constexpr int64_t most_renumbered_tokens = int64_t{1} << 24;

/// What a session must know of a press together with all that it wraps.
struct PressTraits {
  Schedule schedule{.context = false};  ///< From `revisits` to `most_working_tokens`, the inner presses' too.
  Needs needs;
  bool needs_whole_context = false;
  std::optional<Budget> context_budget;
  std::optional<Budget> decoding_budget;
  const BatchedPress* batched = nullptr;

  bool counts_context() const { return context_budget && context_budget->as_count(); }
  /// Whether it has a count to keep, but cannot evict from an earlier span to keep it.
  bool counts_one_span() const { return needs_whole_context && counts_context(); }
  /// Whether it presses the spans of a context together, and not each on its own.
  bool bounds_all_spans() const {
    return schedule.context && !needs_whole_context && (schedule.revisits || counts_context());
  }
};

PressTraits traits_of(const AnyPress& press);
/// It rises with that of any press inside.
int64_t revision_of(const BasePress& press);

}  // namespace kvpress::detail
