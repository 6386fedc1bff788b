#pragma once

#include "prompt/marked_chat.hpp"

namespace kvpress::detail {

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

/// Sees the bytes of a rendered chat before any more work is done, and may throw.
using SizeCheck = std::function<void(size_t bytes)>;

/// It renders the chat with marks and without, so the time is linear in its length. The text is always that without.
/// Throws NotShown if the template leaves out a message, the tools or the calls.
ChatPieces pieces_of(const Chat& chat, const Pipeline& pipeline, const PromptEncoder& encoder,
                     const SizeCheck& check_size);

}  // namespace kvpress::detail
