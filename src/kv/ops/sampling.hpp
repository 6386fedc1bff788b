#pragma once

#include <kvpress/core/token.hpp>
#include <optional>
#include <span>

namespace kvpress::ops {

/// All that decides one token, besides the logits. The random number comes from the host, so a seed means the same on
/// every device.
struct Draw {
  double temperature = 0;  ///< 0 is greedy.
  double top_p = 1;
  int64_t top_k = 0;  ///< 0 for no limit.
  double penalty = 1;
  std::span<const TokenId> penalised;  ///< Each once
  double point = 0;                    ///< In [0, 1)
  std::optional<TokenId> forced;
};

namespace reference {
/// On the host. It is the CPU's way, and the twin of a GPU's kernel. `logits` are finite.
TokenId choose(std::span<const float> logits, const Draw& draw);
}  // namespace reference

}  // namespace kvpress::ops
