#pragma once

#include "session/fed_tokens.hpp"
#include "session/status.hpp"

namespace kvpress::detail {

/// The tokens that a session is taking in, from its cursor on. Between steps there are none.
struct Intake {
  int64_t tokens = 0;
  Phase phase = Phase::context;
};

/// How far a session has come. It moves when a step is finished, and not while the layers take its tokens.
struct Cursor {
  /// The positions of the context that announce_context() said would follow, without leading protected tokens.
  struct Announced {
    int64_t first = 0;
    int64_t end = 0;
  };

  /// The position of the token that follows `intake`.
  int64_t after(Intake intake) const { return tokens_seen + intake.tokens; }
  bool is_protecting() const { return tokens_seen < protect_until; }

  Status status = Status::ready;
  int64_t tokens_seen = 0;
  Announced announced;
  int64_t protect_until = 0;  ///< The end of the latest span from protect_next().
  bool long_range = false;    ///< Of LongRoPE
  FedTokens fed;
  /// The newest tokens, if a press has let them wait. Their parts stay open, whole and exact.
  std::vector<TokenId> waiting;
};

}  // namespace kvpress::detail
