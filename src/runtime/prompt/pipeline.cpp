#include <kvpress/core/hub.hpp>
#include <kvpress/pipeline/pipeline.hpp>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "engine/context_spans.hpp"
#include "engine/run_to_end.hpp"
#include "formats/model_path.hpp"
#include "prompt/document_prompt.hpp"
#include "prompt/feeding.hpp"
#include "prompt/saved_notes.hpp"
#include "text/tokenizer_document.hpp"

namespace kvpress {
namespace {

using detail::DocumentPrompt;

/// Feeds `spans`, and keeps the context's accounts.
void feed_documents(const Pipeline& pipeline, Context& context, std::vector<ContextSpan> spans,
                    CompressOptions options) {
  const int64_t tokens = context.tokens() + detail::token_count(spans);
  const detail::Stopwatch watch;
  options.enable_thinking = context.enable_thinking;
  context.session = detail::with_spans_fed(pipeline, std::move(context.session), std::move(spans), options);
  context.prefill_seconds += watch.seconds() - context.session.compress_seconds();
  context.added_tokens = context.session.tokens_seen() - tokens;
}

void check_sizes(const Pipeline& pipeline, std::span<const Document> documents, const Session& session) {
  for (const Document& document : documents)
    detail::check_text_size(pipeline, document.text.size(), detail::most_further_tokens(session));
}

}  // namespace

void Context::save(const std::filesystem::path& file) const { session.save(file, detail::notes_of(*this)); }

Pipeline::Pipeline(Model model, Tokenizer tokenizer, ChatTemplate chat, PromptOptions prompts)
    : model_(std::move(model)),
      tokenizer_(std::move(tokenizer)),
      chat_(std::move(chat)),
      prompts_(std::move(prompts)),
      digests_(detail::digests_of(tokenizer_, chat_)) {}

Pipeline Pipeline::load(const std::string& folder_or_name, const ModelOptions& options, const PromptOptions& prompts) {
  // The small files first, so that a fault in one shows before the weights are read.
  const std::filesystem::path folder = detail::find_model(folder_or_name);
  ChatTemplate chat = ChatTemplate::load(folder, prompts.chat_template);
  const Model model = Model::load(folder_or_name, options);
  return {model, Tokenizer::load(detail::tokenizer_file(folder)), std::move(chat), prompts};
}

std::vector<TokenId> Pipeline::context_tokens(std::string_view document, bool enable_thinking) const {
  detail::check_text_size(*this, document.size(), model_.info()->max_positions);
  return DocumentPrompt(*this, enable_thinking).context(document);
}

PromptInfo Pipeline::prompt_info(bool enable_thinking) const {
  const PromptFrame frame = chat_.frame("x", {.enable_thinking = enable_thinking});
  return {[tokenizer = tokenizer_](std::string_view text) { return tokenizer.encode_continuation(text); },
          DocumentPrompt(*this, enable_thinking).opening_length(),
          tokenizer_.encode_continuation(frame.after_question)};
}

Context Pipeline::compress(std::string_view document, const AnyPress& press, const CompressOptions& options) const {
  return compress_documents({{std::string(document)}}, press, options);
}

Context Pipeline::compress_documents(const std::vector<Document>& documents, const AnyPress& press,
                                     const CompressOptions& options) const {
  Context context{.session = Session(model_.info(), press, options.session),
                  .enable_thinking = options.enable_thinking,
                  .system = options.system,
                  .digests = digests_};
  detail::warn_without_template(*this, context.session);
  check_sizes(*this, documents, context.session);
  feed_documents(*this, context, DocumentPrompt(*this, context).opening_spans(documents, options.protect_system),
                 options);
  return context;
}

void Pipeline::add_documents(Context& context, const std::vector<Document>& documents,
                             const CompressOptions& options) const {
  if (!options.system.empty() && options.system != context.system)
    detail::fail("a system prompt comes before all documents, so a context cannot get another");
  Context longer = context.fork();
  longer.prefill_seconds = context.prefill_seconds;
  check_sizes(*this, documents, longer.session);
  const std::vector<ContextSpan> spans = DocumentPrompt(*this, context).further_spans(context.tokens(), documents);
  if (spans.empty()) return;
  feed_documents(*this, longer, spans, options);
  context = std::move(longer);
}

Context Pipeline::load_context(const std::filesystem::path& file,
                               const std::function<AnyPress(const std::string&)>& make_press) const {
  detail::SavedCache saved = detail::SavedCache::load(*this, file, make_press);
  if (saved.notes.contains(detail::conversation_note))
    detail::fail("{} holds a conversation; resume it with `kvpress chat` or Conversation::load()", file.string());
  return std::move(saved).as_context();
}

GenerationRequest Pipeline::request(Context context, std::string_view question, const AnswerOptions& options) const {
  const DocumentPrompt prompt(*this, context);
  const DocumentPrompt::Question asked = prompt.question(context.tokens(), question, options.answer_prefix);
  detail::warn_without_template(*this, context.session);
  return {.session = std::move(context.session),
          .question = asked.tokens,
          .options = options.generate,
          .closing_tokens = asked.closing_tokens,
          .prompt = prompt_info(context.enable_thinking),
          .tokenizer = tokenizer_,
          .reply = prompt.reply_to(asked)};
}

Answer Pipeline::complete(GenerationRequest request, const std::function<void(std::string_view)>& on_text) const {
  request.tokenizer = tokenizer_;
  return detail::run_to_end(model_, std::move(request), on_text);
}

Answer Pipeline::answer(const Context& context, std::string_view question, const AnswerOptions& options) const {
  return answer(context.fork(), question, options);
}

Answer Pipeline::answer(Context&& context, std::string_view question, const AnswerOptions& options) const {
  return complete(request(std::move(context), question, options), options.on_text);
}

}  // namespace kvpress
