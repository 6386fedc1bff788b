#include "prompt/chat_prompt.hpp"

#include "core/fail.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {
namespace {

/// Of a prompt's end, where a template may open the reply's thinking.
constexpr size_t reply_heading_bytes = 32;

/// Takes the stand-in, and the spaces before it, from the end of `text`. Returns those.
std::string take_stand_in(std::string& text) {
  if (!text.ends_with(documents_stand_in)) fail("the chat template does not show the user's message as it is");
  text.resize(text.size() - documents_stand_in.size());
  std::string spaces = text.substr(without_last_spaces(text).size());
  text.resize(text.size() - spaces.size());
  return spaces;
}

}  // namespace

std::vector<TokenId> CutPrompt::tokens() const {
  std::vector<TokenId> all;
  for (const ContextSpan& span : history) all.insert(all.end(), span.tokens.begin(), span.tokens.end());
  all.insert(all.end(), question.begin(), question.end());
  return all;
}

void CutPrompt::skip(int64_t count) {
  const auto skip_in = [&](std::vector<TokenId>& tokens, int64_t most) {
    const int64_t skipped = std::min(count, most);
    tokens.erase(tokens.begin(), tokens.begin() + skipped);
    count -= skipped;
  };
  for (ContextSpan& span : history) skip_in(span.tokens, std::ssize(span.tokens));
  std::erase_if(history, [](const ContextSpan& span) { return span.tokens.empty(); });
  skip_in(question, std::ssize(question) - 1);
  closing_tokens = std::min(closing_tokens, std::ssize(question));
}

void CutPrompt::move_question_to_history(int64_t exact_tokens, bool protect, bool is_stored) {
  // The reply needs a token to go on from.
  const int64_t count = std::ssize(question) - std::max<int64_t>(1, closing_tokens + exact_tokens);
  if (count <= 0) return;
  history.push_back(
      {.tokens = {question.begin(), question.begin() + count}, .protect = protect, .is_stored = is_stored});
  question.erase(question.begin(), question.begin() + count);
}

CutPrompt cut_chat(const Chat& chat, const Pipeline& pipeline, const PromptEncoder& encoder,
                   const SizeCheck& check_size) {
  using enum Mark::Kind;
  const auto [pieces, closing, has_lost_cuts] = pieces_of(chat, pipeline, encoder, check_size);
  CutPrompt prompt{.has_lost_cuts = has_lost_cuts};
  int64_t count = 0;
  const auto encode = [&](const std::string& text) {
    if (text.empty()) return std::vector<TokenId>();
    std::vector<TokenId> tokens = count == 0 ? encoder.encode(text) : encoder.encode_continuation(text);
    count += std::ssize(tokens);
    return tokens;
  };
  std::string text;
  bool is_question = false;
  size_t found_documents = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Mark mark = pieces[i].ends_with;
    text += pieces[i].text;
    if (mark.kind == system_end && i + 1 < pieces.size() && pieces[i + 1].ends_with.is_of_system()) continue;
    if (mark.kind == documents) {
      prompt.spaces_before_documents = take_stand_in(text);
      ++found_documents;
    }
    std::vector<TokenId> tokens = encode(std::exchange(text, ""));
    prompt.cuts.push_back({mark, count});
    is_question = is_question || mark.kind == question_end;
    if (is_question) {
      prompt.question.insert(prompt.question.end(), tokens.begin(), tokens.end());
    } else if (!tokens.empty()) {
      prompt.history.push_back({std::move(tokens), pieces[i].is_exact});
    }
  }
  if (found_documents != chat.with_documents.size())
    fail("the chat template does not show the user's message as it is");

  const std::string answer_prefix = encoder.protect(chat.answer_prefix, PromptEncoder::Turn::assistant);
  const std::vector<TokenId> closing_tokens = encode(closing + answer_prefix);
  prompt.question.insert(prompt.question.end(), closing_tokens.begin(), closing_tokens.end());
  prompt.closing_tokens = std::ssize(closing_tokens);
  // The reply needs a token to go on from.
  if (prompt.question.empty() && !prompt.history.empty()) {
    prompt.question = std::move(prompt.history.back().tokens);
    prompt.history.pop_back();
  }
  const std::string heading = closing.substr(closing.size() - std::min(closing.size(), reply_heading_bytes));
  prompt.reply.starts_as_thinking = thinking_after(heading + answer_prefix) == PromptThinking::opened;
  return prompt;
}

}  // namespace kvpress::detail
