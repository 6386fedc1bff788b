#pragma once

#include <kvpress/press/runner.hpp>

// What `auto` does in a chat, besides compressing.
namespace kvpress::fitting {

/// Lets the newest turns wait, and older ones too until they have `least_block` tokens together. What is left of
/// Runner::tokens() is to be compressed.
void let_turns_wait(Runner& runner, ChatHistory& chat, int64_t least_block);

/// Under a cache limit, fits older blocks again, smaller, until there is room for more. In the end the oldest go.
void make_room(Runner& runner, ChatHistory& chat);

/// In a chat under a cache limit, keeps Runner::tokens() for make_room() to repeat.
void remember_text(Runner& runner);

}  // namespace kvpress::fitting
