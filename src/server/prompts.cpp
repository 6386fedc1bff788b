#include "server/prompts.hpp"

#include "core/fail.hpp"
#include "server/request_fields.hpp"
#include "text/unicode.hpp"

namespace kvpress::server {
namespace {

constexpr size_t most_prompts = 128;
/// Real text has 3 to 5. Tokenizing far more only to refuse it would take seconds.
constexpr int64_t most_bytes_for_a_token = 32;
/// How far from a message's text the token that ends its turn, or that ends its heading, may lie.
constexpr size_t heading_bytes = 32;
/// A plain completion has no messages, so it is cut into blocks, short of its last tokens.
constexpr int64_t block_tokens = 256;
constexpr int64_t least_exact_tokens = 64;

std::optional<Mark> mark_at(std::string_view text) {
  static const std::string first = spelling_of(Mark::opening_end);
  static const std::string last = spelling_of(Mark::question_end);
  const std::string_view start = text.substr(0, first.size());
  if (start < first || start > last) return std::nullopt;
  return static_cast<Mark>(start.back() - first.back());
}

bool is_exact(Mark mark) {
  return mark == Mark::opening_end || mark == Mark::system_end || mark == Mark::system_breakpoint;
}

/// A template that knows no tools would drop them in silence.
void check_tools_are_shown(const detail::JsonChat& chat, const std::string& text, const Field& request,
                           const std::function<std::string(const detail::JsonChat&)>& render) {
  constexpr const char* reason = "cannot be used: the model's chat template does not show them";
  if (!chat.tools.is_null() && render({.messages = chat.messages}) == text) request["tools"].refuse(reason);
  const auto has_calls = [](const OrderedJson& message) { return message.contains("tool_calls"); };
  const auto first = std::find_if(chat.messages.begin(), chat.messages.end(), has_calls);
  if (first == chat.messages.end()) return;
  detail::JsonChat without = chat;
  for (OrderedJson& message : without.messages) message.erase("tool_calls");
  if (render(without) == text) request["messages"].items()[first - chat.messages.begin()]["tool_calls"].refuse(reason);
}

Prompt in_blocks(const std::vector<TokenId>& tokens) {
  Prompt prompt;
  auto next = tokens.begin();
  for (; tokens.end() - next >= block_tokens + least_exact_tokens; next += block_tokens)
    prompt.history.push_back({{next, next + block_tokens}});
  prompt.question.assign(next, tokens.end());
  return prompt;
}

}  // namespace

std::vector<TokenId> Prompt::tokens() const {
  std::vector<TokenId> all;
  for (const ContextSpan& span : history) all.insert(all.end(), span.tokens.begin(), span.tokens.end());
  all.insert(all.end(), question.begin(), question.end());
  return all;
}

PromptReader::PromptReader(const Pipeline& pipeline) : pipeline_(pipeline), encoder_(pipeline) {
  encoder_.for_untrusted_text();
}

void PromptReader::check_size(size_t bytes, const std::string& name) const {
  const int64_t limit = pipeline_.model().info()->max_positions;
  if (static_cast<int64_t>(bytes) <= most_bytes_for_a_token * limit) return;
  throw ApiError(
      400,
      fmt::format("a prompt of {} bytes is far beyond the model's maximum context length of {} tokens", bytes, limit),
      "context_length_exceeded", name);
}

void PromptReader::check_length(const Prompt& prompt, const std::string& name) const {
  const int64_t limit = pipeline_.model().info()->max_positions;
  const int64_t length = std::ssize(prompt.tokens());
  if (length == 0) throw ApiError(400, "the prompt is empty", "", name);
  if (length <= limit) return;
  throw ApiError(400,
                 fmt::format("the prompt has {} tokens, but the model's maximum context length is {}", length, limit),
                 "context_length_exceeded", name);
}

/// Renders the chat twice, with marks and without, so the time is linear in its length. If the marks have changed what
/// the template does, the prompt is one piece: it is right, though nothing is compressed or shared.
auto PromptReader::pieces_of(const ChatMessages& messages, const Field& request, const ChatOptions& options) const
    -> std::vector<Piece> {
  const auto render = [&](const detail::JsonChat& chat) { return chat.render(pipeline_.chat(), options); };
  const std::string plain = render(messages.plain());
  check_size(plain.size(), "messages");
  check_tools_are_shown(messages.plain(), plain, request, render);

  const std::string marked = render(messages.marked());
  std::vector<Piece> pieces(1);
  std::string joined;
  for (std::string_view rest = marked; !rest.empty();) {
    const size_t size = detail::first_character(rest).size;
    if (const std::optional<Mark> mark = mark_at(rest)) {
      pieces.back().ends_with = mark;
      pieces.emplace_back();
    } else {
      pieces.back().text += rest.substr(0, size);
      joined += rest.substr(0, size);
    }
    rest.remove_prefix(size);
  }
  return joined == plain ? pieces : std::vector<Piece>{{plain}};
}

/// Before a control token, the pieces have the very tokens that the whole has. A breakpoint stays where it is, so that
/// a document's tokens do not depend on the question.
void PromptReader::move_cuts_to_tokens(std::vector<Piece>& pieces) const {
  const auto control_tokens_in = [&](std::string_view text) {
    std::vector<size_t> offsets;
    for (const Tokenizer::AddedToken& token : pipeline_.tokenizer().added_tokens_in(text)) {
      if (!detail::trim(text.substr(token.offset, token.size)).empty()) offsets.push_back(token.offset);
    }
    return offsets;
  };
  for (size_t i = 0; i + 1 < pieces.size(); ++i) {
    std::string& before = pieces[i].text;
    std::string& after = pieces[i + 1].text;
    const Mark mark = *pieces[i].ends_with;
    if (mark == Mark::opening_end) {
      const size_t heading = before.size() - std::min(before.size(), heading_bytes);
      const std::vector<size_t> found = control_tokens_in(std::string_view(before).substr(heading));
      const size_t cut = found.empty() ? detail::without_last_spaces(before).size() : heading + found.back();
      after.insert(0, before, cut);
      before.resize(cut);
    } else if (mark != Mark::breakpoint && mark != Mark::system_breakpoint) {
      const std::vector<size_t> found = control_tokens_in(std::string_view(after).substr(0, heading_bytes));
      const size_t cut = found.empty() ? 0 : found.front();
      before.append(after, 0, cut);
      after.erase(0, cut);
    }
  }
}

Prompt PromptReader::chat(const Field& request, std::string_view body, bool enable_thinking) const {
  const ChatMessages messages(request, body, encoder_);
  std::vector<Piece> pieces = pieces_of(messages, request, {.enable_thinking = enable_thinking});
  move_cuts_to_tokens(pieces);

  Prompt prompt{.offers_tools = !messages.plain().tools.is_null()};
  bool is_first = true;
  const auto encode = [&](const std::string& text) {
    if (text.empty()) return std::vector<TokenId>();
    return std::exchange(is_first, false) ? encoder_.encode(text) : encoder_.encode_continuation(text);
  };
  std::string text;
  bool is_question = false;
  for (size_t i = 0; i + 1 < pieces.size(); ++i) {
    text += pieces[i].text;
    const Mark mark = *pieces[i].ends_with;
    const std::optional<Mark> next = pieces[i + 1].ends_with;
    if (mark == Mark::system_end && next && is_exact(*next)) continue;
    std::vector<TokenId> tokens = encode(std::exchange(text, ""));
    is_question = is_question || mark == Mark::question_end;
    if (is_question) {
      prompt.question.insert(prompt.question.end(), tokens.begin(), tokens.end());
    } else if (!tokens.empty()) {
      prompt.history.push_back({std::move(tokens), is_exact(mark)});
    }
  }
  const std::string& closing = pieces.back().text;
  const std::vector<TokenId> closing_tokens = encode(closing);
  prompt.question.insert(prompt.question.end(), closing_tokens.begin(), closing_tokens.end());
  if (is_question) prompt.closing_tokens = std::ssize(closing_tokens);
  // The reply needs a token to go on from.
  if (prompt.question.empty() && !prompt.history.empty()) {
    prompt.question = std::move(prompt.history.back().tokens);
    prompt.history.pop_back();
  }
  const std::string_view heading =
      std::string_view(closing).substr(closing.size() - std::min(closing.size(), heading_bytes));
  prompt.thinking = detail::thinking_after(heading);
  return prompt;
}

std::vector<TokenId> PromptReader::tokens(const Field& list) const {
  if (!list.is_list()) list.refuse("must be a list of token ids");
  const int64_t vocabulary = pipeline_.model().vocab_size();
  std::vector<TokenId> all;
  for (const Json& id : list.json()) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= static_cast<uint64_t>(vocabulary))
      list.refuse(fmt::format("must hold token ids from 0 to {}, but item {} is none", vocabulary - 1, all.size()));
    all.push_back(id.get<TokenId>());
  }
  return all;
}

std::vector<TokenId> PromptReader::tokens(const Field& text, bool with_leading_tokens) const {
  check_size(text.text().size(), "prompt");
  std::vector<TokenId> all = pipeline_.tokenizer().encode(text.text());
  const std::span<const TokenId> leading = pipeline_.tokenizer().leading_tokens();
  const bool has_them = std::ranges::mismatch(leading, all).in1 == leading.end();
  if (with_leading_tokens && !has_them) all.insert(all.begin(), leading.begin(), leading.end());
  return all;
}

std::vector<Prompt> PromptReader::completions(const Field& request) const {
  const Field field = request["prompt"];
  const bool is_several = field.is_list() && !field.json().empty() && !field.json().front().is_number();
  std::vector<Prompt> prompts;
  for (const Field& one : is_several ? at_most(field, most_prompts) : std::vector{field}) {
    if (!one.is_text() && !one.json().is_array()) one.refuse("must be a string or a list of token ids");
    const bool with_leading_tokens = request["add_special_tokens"].flag_or(true);
    Prompt& prompt = prompts.emplace_back(in_blocks(one.is_text() ? tokens(one, with_leading_tokens) : tokens(one)));
    check_length(prompt, "prompt");
    prompt.text = one.is_text() ? one.text() : pipeline_.tokenizer().decode(prompt.tokens(), /*keep_special=*/true);
  }
  return prompts;
}

}  // namespace kvpress::server
