#include "server/prompts.hpp"

#include "core/fail.hpp"
#include "server/request_fields.hpp"

namespace kvpress::server {
namespace {

constexpr size_t most_prompts = 128;
/// Real text has 3 to 5. Tokenizing far more only to refuse it would take seconds.
constexpr int64_t most_bytes_for_a_token = 32;
/// A plain completion has no messages, so it is cut into blocks, short of its last tokens.
constexpr int64_t block_tokens = 256;
constexpr int64_t least_exact_tokens = 64;

Prompt in_blocks(const std::vector<TokenId>& tokens) {
  Prompt prompt{{.reply = {.continues_text = true}}};
  auto next = tokens.begin();
  for (; tokens.end() - next >= block_tokens + least_exact_tokens; next += block_tokens)
    prompt.history.push_back({{next, next + block_tokens}});
  prompt.question.assign(next, tokens.end());
  return prompt;
}

}  // namespace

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

Prompt PromptReader::of_chat(const detail::Chat& chat) const {
  Prompt prompt{detail::cut_chat(chat, pipeline_, encoder_, [&](size_t bytes) { check_size(bytes, "messages"); })};
  prompt.reply.offers_tools = !chat.tools.is_null();
  prompt.reply.shows_tags = true;
  return prompt;
}

Prompt PromptReader::of_chat(const detail::Chat& chat, const Field& request) const {
  try {
    return of_chat(chat);
  } catch (const detail::NotShown& fault) {
    refuse_field(request, fault);
  }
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
