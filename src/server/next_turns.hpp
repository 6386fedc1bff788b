#pragma once

#include <deque>

#include "server/orders.hpp"

namespace kvpress::server {

/// A chat that has been answered, and will probably come again with the reply and one more message.
struct AnsweredChat {
  std::shared_ptr<const Order> order;
  Message reply;
};

/// The chats whose last message and reply an idle server is to compress ahead of their next turn.
class NextTurns {
 public:
  bool empty() const { return chats_.empty(); }
  /// It takes the place of its earlier turns. Of too many, the oldest go.
  void add(AnsweredChat chat);
  /// The newest.
  AnsweredChat take();
  /// For one that has had to give way, unless it has gone on since.
  void put_back(AnsweredChat chat);

 private:
  std::deque<AnsweredChat> chats_;
};

}  // namespace kvpress::server
