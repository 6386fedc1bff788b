#pragma once

#include <kvpress/core/model_info.hpp>

#include "model/families.hpp"

namespace kvpress::detail {

struct RopeConfig {
  Rope rope;
  std::optional<LongRope> long_rope;
  int64_t reach = 0;  ///< The length that scaling extends the model to, if it says.
};

/// `parameters` is rope_parameters or rope_scaling, and may be absent; `config` holds what older files keep outside.
RopeConfig read_rope(const Field& config, const Field& parameters, const Family& family, double fallback_theta,
                     int64_t head_dim, int64_t max_positions);

}  // namespace kvpress::detail
