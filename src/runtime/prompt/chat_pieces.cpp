#include "prompt/chat_pieces.hpp"

#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

using Piece = ChatPieces::Piece;
using Render = std::function<std::string(const JsonChat&)>;

/// Each piece of `marked` should follow the last in `plain`. One that does not is looked for by its end.
ChatPieces cut_at_marks(std::string_view plain, std::string_view marked, std::string_view opening) {
  constexpr size_t sought_bytes = 48;
  constexpr int most_lost_cuts = 16;  // Each has cost a search of all the text.
  ChatPieces chat;
  int lost_cuts = 0;
  for (size_t at = 0; lost_cuts < most_lost_cuts && (at = marked.find(opening)) != marked.npos;) {
    const std::string_view text = marked.substr(0, at);
    marked.remove_prefix(at + opening.size());
    const std::optional<Mark> mark = Mark::take(marked);
    const std::string_view sought =
        plain.starts_with(text) ? text : text.substr(text.size() - std::min(text.size(), sought_bytes));
    const size_t found = plain.find(sought);
    if (!mark || found == plain.npos) {
      ++lost_cuts;
      continue;
    }
    chat.pieces.push_back({std::string(plain.substr(0, found + sought.size())), *mark, mark->is_of_system()});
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

void check_calls_are_shown(const JsonChat& json, const Chat& chat, std::string_view plain, const Render& render) {
  const auto first = std::ranges::find_if_not(chat.messages, &std::vector<ToolCall>::empty, &Message::tool_calls);
  if (first == chat.messages.end()) return;
  JsonChat without = json;
  for (OrderedJson& message : without.messages) message.erase("tool_calls");
  if (render(without) != plain) return;
  throw NotShown("the chat template does not show tool calls", NotShown::Part::tool_calls,
                 first - chat.messages.begin());
}

/// Before a control token, the two sides have the very tokens that the whole has. A breakpoint stays where it is, so
/// that a document's tokens do not depend on the question.
void move_cut_to_token(Piece& piece, std::string& after, const Tokenizer& tokenizer) {
  // How far from a message's text the token that ends its turn, or one of its heading, may lie.
  constexpr size_t reach = 32;
  const auto control_tokens_in = [&](std::string_view text) {
    std::vector<size_t> offsets;
    for (const Tokenizer::AddedToken& token : tokenizer.added_tokens_in(text)) {
      if (!trim(text.substr(token.offset, token.size)).empty()) offsets.push_back(token.offset);
    }
    return offsets;
  };
  using enum Mark::Kind;
  std::string& before = piece.text;
  if (piece.ends_with.kind == opening_end) {
    const size_t heading = before.size() - std::min(before.size(), reach);
    const std::vector<size_t> found = control_tokens_in(std::string_view(before).substr(heading));
    const size_t cut = found.empty() ? without_last_spaces(before).size() : heading + found.back();
    after.insert(0, before, cut);
    before.resize(cut);
  } else if (piece.ends_with.kind == system_end || piece.ends_with.kind == message_end ||
             piece.ends_with.kind == question_end) {
    const std::vector<size_t> found = control_tokens_in(std::string_view(after).substr(0, reach));
    const size_t cut = found.empty() ? 0 : found.front();
    before.append(after, 0, cut);
    after.erase(0, cut);
  }
}

}  // namespace

ChatPieces pieces_of(const Chat& chat, const Pipeline& pipeline, const PromptEncoder& encoder,
                     const SizeCheck& check_size) {
  const Render render = [&](const JsonChat& json) { return json.render(pipeline.chat(), chat.options); };
  const MarkedChat json = mark_chat(chat, pipeline.chat(), encoder);
  const std::string plain = render(json.plain);
  check_size(plain.size());
  ChatPieces cut = cut_at_marks(plain, render(json.marked), json.mark_opening);
  if (!chat.tools.is_null()) {
    const std::string without = render({.messages = json.plain.messages});
    if (without == plain) throw NotShown("the chat template does not show tools", NotShown::Part::tools);
    keep_tools_exact(cut.pieces, plain, without);
  }
  check_calls_are_shown(json.plain, chat, plain, render);
  for (size_t i = 0; i < cut.pieces.size(); ++i) {
    std::string& after = i + 1 < cut.pieces.size() ? cut.pieces[i + 1].text : cut.closing;
    move_cut_to_token(cut.pieces[i], after, pipeline.tokenizer());
  }
  return cut;
}

}  // namespace kvpress::detail
