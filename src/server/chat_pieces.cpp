#include "server/chat_pieces.hpp"

#include "text/unicode.hpp"

namespace kvpress::server {
namespace {

using Piece = ChatPieces::Piece;
using Render = std::function<std::string(const detail::JsonChat&)>;

constexpr const char* not_shown = "cannot be used: the model's chat template does not show them";

/// Each piece of `marked` should follow the last in `plain`. One that does not is looked for by its end.
ChatPieces cut_at_marks(std::string_view plain, std::string_view marked) {
  constexpr size_t sought_bytes = 48;
  constexpr int most_lost_cuts = 16;  // Each has cost a search of all the text.
  ChatPieces chat;
  int lost_cuts = 0;
  for (size_t at = 0; lost_cuts < most_lost_cuts && (at = marked.find(mark_opening)) != marked.npos;) {
    const std::string_view text = marked.substr(0, at);
    marked.remove_prefix(at + mark_opening.size());
    const std::optional<Mark> mark = take_mark(marked);
    const std::string_view sought =
        plain.starts_with(text) ? text : text.substr(text.size() - std::min(text.size(), sought_bytes));
    const size_t found = plain.find(sought);
    if (!mark || found == plain.npos) {
      ++lost_cuts;
      continue;
    }
    chat.pieces.push_back({std::string(plain.substr(0, found + sought.size())), *mark, is_of_system(*mark)});
    plain.remove_prefix(found + sought.size());
  }
  chat.closing = plain;
  chat.has_lost_cuts = lost_cuts > 0;
  return chat;
}

/// A template may put the tools anywhere. They are where `plain` differs from the chat `without` them.
void keep_tools_exact(std::vector<Piece>& pieces, std::string_view plain, std::string_view without) {
  const int64_t begin = std::ranges::mismatch(plain, without).in1 - plain.begin();
  const int64_t end =
      plain.rend() - std::mismatch(plain.rbegin(), plain.rend(), without.rbegin(), without.rend()).first;
  for (int64_t offset = 0; Piece& piece : pieces) {
    const int64_t next = offset + std::ssize(piece.text);
    piece.is_exact = piece.is_exact || (offset < std::max(end, begin + 1) && begin < next);
    offset = next;
  }
}

void check_calls_are_shown(detail::JsonChat chat, std::string_view plain, const Field& request, const Render& render) {
  size_t with_calls = 0;
  for (OrderedJson& message : chat.messages) with_calls += message.erase("tool_calls");
  if (with_calls == 0 || render(chat) != plain) return;
  for (const Field& message : request["messages"].items()) {
    if (message["tool_calls"] && !message["tool_calls"].json().empty()) message["tool_calls"].refuse(not_shown);
  }
}

/// Before a control token, the two sides have the very tokens that the whole has. A breakpoint stays where it is, so
/// that a document's tokens do not depend on the question.
void move_cut_to_token(Piece& piece, std::string& after, const Tokenizer& tokenizer) {
  // How far from a message's text the token that ends its turn, or one of its heading, may lie.
  constexpr size_t reach = 32;
  const auto control_tokens_in = [&](std::string_view text) {
    std::vector<size_t> offsets;
    for (const Tokenizer::AddedToken& token : tokenizer.added_tokens_in(text)) {
      if (!detail::trim(text.substr(token.offset, token.size)).empty()) offsets.push_back(token.offset);
    }
    return offsets;
  };
  std::string& before = piece.text;
  if (piece.ends_with == Mark::opening_end) {
    const size_t heading = before.size() - std::min(before.size(), reach);
    const std::vector<size_t> found = control_tokens_in(std::string_view(before).substr(heading));
    const size_t cut = found.empty() ? detail::without_last_spaces(before).size() : heading + found.back();
    after.insert(0, before, cut);
    before.resize(cut);
  } else if (piece.ends_with != Mark::breakpoint && piece.ends_with != Mark::system_breakpoint) {
    const std::vector<size_t> found = control_tokens_in(std::string_view(after).substr(0, reach));
    const size_t cut = found.empty() ? 0 : found.front();
    before.append(after, 0, cut);
    after.erase(0, cut);
  }
}

}  // namespace

ChatPieces cut_chat(const Pipeline& pipeline, const ChatMessages& messages, const ChatOptions& options,
                    const Field& request, const std::function<void(size_t)>& check_size) {
  const Render render = [&](const detail::JsonChat& chat) { return chat.render(pipeline.chat(), options); };
  const std::string plain = render(messages.plain());
  check_size(plain.size());
  ChatPieces chat = cut_at_marks(plain, render(messages.marked()));
  if (!messages.plain().tools.is_null()) {
    const std::string without = render({.messages = messages.plain().messages});
    if (without == plain) request["tools"].refuse(not_shown);
    keep_tools_exact(chat.pieces, plain, without);
  }
  check_calls_are_shown(messages.plain(), plain, request, render);
  for (size_t i = 0; i < chat.pieces.size(); ++i) {
    std::string& after = i + 1 < chat.pieces.size() ? chat.pieces[i + 1].text : chat.closing;
    move_cut_to_token(chat.pieces[i], after, pipeline.tokenizer());
  }
  return chat;
}

}  // namespace kvpress::server
