#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/ops/row_format.hpp>

// What makes a few bits enough. A calibrated row holds hadamard((row − centre) × balance): without the channels'
// offsets, with the precision where queries look, and with every outlier spread over all channels.
namespace kvpress::ops {

/// [heads, 3, dim], from samples of each head's `keys` and `values` ([heads, rows, dim]) and the root mean square of
/// its queries' channels ([heads, dim]). `weights` ([heads, rows]), if given, says how much each row counts.
at::Tensor calibrate(const at::Tensor& keys, const at::Tensor& values, const at::Tensor& query_sizes,
                     const at::Tensor& weights = {});

/// [heads, dim], from the squares of some queries' channels, of which the first 2 × `pairs` rotate. RoPE turns the two
/// channels of a pair into each other, so later queries have their mean in both.
at::Tensor query_sizes(const at::Tensor& energy, int64_t pairs);

// Between plain vectors ([..., rows, dim]) and what calibrated rows hold, in float32. `calibration` is [..., 3, dim].
at::Tensor to_stored_keys(const at::Tensor& keys, const at::Tensor& calibration);
at::Tensor to_plain_keys(const at::Tensor& stored, const at::Tensor& calibration);
at::Tensor to_stored_values(const at::Tensor& values, const at::Tensor& calibration);
at::Tensor to_plain_values(const at::Tensor& stored, const at::Tensor& calibration);

/// As encode_rows() of `stored` keys ([heads, rows, dim]), in 4 bits or fewer, for queries of this `covariance`
/// ([heads, dim, dim]). Later channels make up for the errors of earlier ones, as in GPTQ
/// (https://arxiv.org/abs/2210.17323), so the logits change less and the keys more.
at::Tensor encode_keys(const at::Tensor& stored, const at::Tensor& calibration, const at::Tensor& covariance,
                       RowFormat format);

}  // namespace kvpress::ops
