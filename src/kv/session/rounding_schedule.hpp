#pragma once

#include <kvpress/ops/row_format.hpp>
#include <string>

// Which entries of a quantized cache stay exact, and for how long.
namespace kvpress::detail {

/// A sequence's first tokens draw most attention, and are unlike all others.
constexpr int64_t exact_sinks = 4;
/// Older entries are rounded once there are this many.
constexpr int64_t rounding_interval = 64;
/// A span of this many tokens gets calibrations of its own. Shorter ones share theirs with what follows.
constexpr int64_t least_document_tokens = 512;
/// A press that has yet to judge the newest tokens keeps up to this many exact, so that it need not thaw at each step.
constexpr int64_t most_undecided_tokens = 256;
/// Entries would leave a shorter sliding window about as soon as they are rounded.
constexpr int64_t least_rounded_window = 128;

/// How many of the newest tokens stay exact. They take the same bytes in any type.
constexpr int64_t exact_newest(RowFormat exact) { return 256 / exact.bits(); }

/// The tensor in a layer's PressState, [heads, dim], that sums the squares of the queries' channels.
constexpr std::string_view query_energy_name = "kvpress.query_energy";

}  // namespace kvpress::detail
