#include <kvpress/core/hub.hpp>
#include <kvpress/pipeline/pipeline.hpp>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "pipeline/prompt_encoder.hpp"

namespace kvpress {

void Context::save(const std::filesystem::path& file) const {
  session.save(
      file, {{"enable_thinking", enable_thinking ? "true" : "false"}, {"added_tokens", std::to_string(added_tokens)}});
}

Pipeline Pipeline::load(const std::string& folder_or_name, const ModelOptions& options) {
  return load(folder_or_name, options, {});
}

Pipeline Pipeline::load(const std::string& folder_or_name, const ModelOptions& options, const PromptOptions& prompts) {
  // The small files first, so that a fault in one shows before the weights are read.
  const std::filesystem::path folder = find_checkpoint(folder_or_name);
  ChatTemplate chat =
      prompts.chat_template.empty() ? ChatTemplate::load(folder) : ChatTemplate::load(folder, prompts.chat_template);
  const Model model = Model::load(folder_or_name, options);
  return {model, Tokenizer::load(folder / "tokenizer.json"), std::move(chat), prompts};
}

std::vector<TokenId> Pipeline::context_tokens(std::string_view document, bool enable_thinking) const {
  // No vocabulary has tokens this long, and tokenizing gigabytes only to refuse them would take minutes.
  if (std::ssize(document) / 1024 > model_.info()->max_positions) {
    detail::fail("the context of {} MiB is far beyond the model's maximum length of {} tokens", document.size() >> 20,
                 model_.info()->max_positions);
  }
  return detail::PromptEncoder(*this).context(document, enable_thinking);
}

PromptInfo Pipeline::prompt_info(bool enable_thinking) const {
  // A template may trim the message, which would take the opening's last space with an empty one.
  const PromptFrame frame = chat_.frame("x", {.enable_thinking = enable_thinking});
  return {[tokenizer = tokenizer_](std::string_view text) { return tokenizer.encode_continuation(text); },
          std::ssize(tokenizer_.encode(frame.context.substr(0, frame.context.rfind('x')))),
          tokenizer_.encode_continuation(frame.after_question)};
}

Context Pipeline::compress(std::string_view document, const AnyPress& press, const CompressOptions& options) const {
  Context context{Session(model_.info(), press, options.session), options.enable_thinking};
  const std::vector<TokenId> tokens = context_tokens(document, options.enable_thinking);
  detail::PromptEncoder(*this).warn_of(document, context.session);
  const detail::Stopwatch watch;
  model_.prefill(context.session, tokens,
                 {options.prefill_chunk, prompt_info(options.enable_thinking), options.progress});
  context.prefill_seconds = watch.seconds() - context.session.compress_seconds();
  context.added_tokens = context.session.tokens_seen() - std::ssize(tokens);
  return context;
}

Context Pipeline::load_context(const std::filesystem::path& file,
                               const std::function<AnyPress(const std::string&)>& make_press) const {
  std::map<std::string, std::string> notes;
  Session session = Session::load(file, model_.info(), make_press, &notes);
  return {std::move(session), notes["enable_thinking"] == "true", 0,
          std::strtoll(notes["added_tokens"].c_str(), nullptr, 10)};
}

GenerationRequest Pipeline::request(Context context, std::string_view question, const AnswerOptions& options) const {
  const detail::PromptEncoder encoder(*this);
  auto [tokens, closing_tokens] =
      encoder.question(context.session.tokens_seen(), question, options.answer_prefix, context.enable_thinking);
  encoder.warn_of(question, context.session);
  encoder.warn_of(options.answer_prefix, context.session, detail::PromptEncoder::Turn::assistant);
  return {std::move(context.session), std::move(tokens), options.generate, closing_tokens};
}

Answer Pipeline::complete(GenerationRequest request, const std::function<void(std::string_view)>& on_text) const {
  TextStream stream(tokenizer_);
  std::string text;
  const auto add = [&](const std::string& piece) {
    text += piece;
    if (on_text && !piece.empty()) on_text(piece);
  };
  request.on_token = [&, inner = std::move(request.on_token)](TokenId token, const at::Tensor& logprobs) {
    if (inner) inner(token, logprobs);
    add(stream.push(token));
  };
  Generation generation = generate(model_, std::move(request));
  add(stream.finish());
  return {std::move(generation), std::move(text)};
}

Answer Pipeline::answer(const Context& context, std::string_view question, const AnswerOptions& options) const {
  return answer({context.session.fork(), context.enable_thinking}, question, options);
}

Answer Pipeline::answer(Context&& context, std::string_view question, const AnswerOptions& options) const {
  return complete(request(std::move(context), question, options), options.on_text);
}

}  // namespace kvpress
