#pragma once

#include "server/chat_messages.hpp"

namespace kvpress::server {

/// A chat as its template renders it, cut where spans may end.
struct ChatPieces {
  struct Piece {
    std::string text;
    Mark ends_with;
    bool is_exact = false;
  };

  std::vector<Piece> pieces;
  std::string closing;         ///< What follows the last of them
  bool has_lost_cuts = false;  ///< As the marks have changed what the template does
};

/// It renders the chat with marks and without, so the time is linear in its length. The text is always that without.
/// `check_size` sees its bytes before any more work is done. Throws, naming a field of `request`, if the template
/// leaves out tools or calls.
ChatPieces cut_chat(const Pipeline& pipeline, const ChatMessages& messages, const ChatOptions& options,
                    const Field& request, const std::function<void(size_t bytes)>& check_size);

}  // namespace kvpress::server
