#pragma once

#include <kvpress/cache/replacement.hpp>
#include <kvpress/core/token.hpp>
#include <optional>

namespace kvpress {

/// The earlier turns of a chat, for a press that Schedule::tends_chats.
class ChatHistory {
 public:
  /// Entries of all layers that were rounded together.
  struct Block {
    TokenRange range;
    int64_t bytes = 0;
  };

  virtual ~ChatHistory() = default;

  /// How many of Runner::tokens() are those of earlier turns, which have waited. If all are, they can wait no longer.
  virtual int64_t waiting_tokens() const = 0;
  /// Takes the last `count` of Runner::tokens() away from the press. They stay exact, and come again with the next
  /// turn. Call it before anything else edits the layers.
  virtual void let_wait(int64_t count) = 0;

  /// Under a cache limit, the most tokens that are fed and pressed at once.
  virtual std::optional<int64_t> longest_chunk() const = 0;
  /// What must go from blocks(), so that the limit has room for the next turn.
  virtual int64_t excess_bytes() const = 0;
  /// Those that are not protected, oldest first.
  virtual std::vector<Block> blocks() const = 0;
  /// Puts the rounded entries of `replacements`, one for each of Runner::layers(), in place of the blocks in `range`.
  /// Without any, those just go.
  virtual void replace(TokenRange range, std::span<const Replacement> replacements) = 0;
};

}  // namespace kvpress
