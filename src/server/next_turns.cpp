#include "server/next_turns.hpp"

namespace kvpress::server {
namespace {

/// Each holds its messages, which no cache limit counts.
constexpr size_t most_chats = 16;

bool goes_on_from(const AnsweredChat& later, const AnsweredChat& earlier) {
  const std::vector<Message>& start = earlier.order->chat.messages;
  return later.order->prefix_salt == earlier.order->prefix_salt &&
         std::ranges::mismatch(start, later.order->chat.messages).in1 == start.end();
}

}  // namespace

void NextTurns::add(AnsweredChat chat) {
  std::erase_if(chats_, [&](const AnsweredChat& earlier) { return goes_on_from(chat, earlier); });
  chats_.push_back(std::move(chat));
  if (chats_.size() > most_chats) chats_.pop_front();
}

AnsweredChat NextTurns::take() {
  AnsweredChat newest = std::move(chats_.back());
  chats_.pop_back();
  return newest;
}

void NextTurns::put_back(AnsweredChat chat) {
  const bool has_gone_on =
      std::ranges::any_of(chats_, [&](const AnsweredChat& later) { return goes_on_from(later, chat); });
  if (!has_gone_on && chats_.size() < most_chats) chats_.push_front(std::move(chat));
}

}  // namespace kvpress::server
