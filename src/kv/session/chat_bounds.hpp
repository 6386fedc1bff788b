#pragma once

#include <kvpress/session/session.hpp>

// For a chat whose press Schedule::tends_chats.
namespace kvpress::detail {

/// How it shares out its cache limit.
struct ChatBounds {
  int64_t chunk = 0;     ///< The most tokens to feed and press at once
  int64_t question = 0;  ///< So many exact tokens of the newest message are sure to fit.
  /// For the blocks of older turns. The rest is for the newest, the press's work and the reply.
  int64_t pressed_bytes = 0;
};

/// None without a limit, or for another session. What has been fed alone decides them, so a hit has those of a miss.
/// With `protected_tokens`, they are as they will be once so many more of those are fed.
std::optional<ChatBounds> chat_bounds(const Session& session, int64_t protected_tokens = 0);
std::optional<ChatBounds> chat_bounds(const Session::State& state, int64_t protected_tokens = 0);

/// Whether its newest turns are still exact, and will be pressed with later ones.
bool has_waiting_turns(const Session& session);

}  // namespace kvpress::detail
