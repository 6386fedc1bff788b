#pragma once

#include <kvpress/press/runner.hpp>

namespace kvpress::detail {

constexpr int64_t sink_entries = 4;

struct SinkEntries {
  at::Tensor keys;       ///< [heads, count, dim], float32
  at::Tensor positions;  ///< [heads, count], int32
};

/// These heads' first entries, if a sealed part holds them. Many heads put most of their attention there, and a
/// softmax without them would spread it over entries that do not matter.
std::optional<SinkEntries> sealed_sinks(const Layer& layer, int64_t first_head, int64_t heads);

/// From the `activations` of probes of these `lengths`, one after another. The layer's first `open_sinks` entries count
/// as elsewhere too.
ProbeQueries probe_queries(const Layer& layer, const Activations& activations, std::span<const int64_t> lengths,
                           int64_t open_sinks);

}  // namespace kvpress::detail
