#include "eval/evaluator.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "pipeline/prompt_encoder.hpp"
#include "text/thinking.hpp"

namespace kvpress::detail {
namespace {

/// Beyond this, a press's own prefill is better than keeping all layers' activations.
constexpr int64_t max_recorded_bytes = int64_t{2} << 30;

double divergence(const at::Tensor& reference, const at::Tensor& other) {
  return std::max(0.0, (reference.to(at::kDouble).exp() * (reference - other)).sum().item<double>());
}

}  // namespace

Evaluator::Evaluator(Pipeline pipeline, std::span<const AnyPress> presses, EvaluationOptions options)
    : pipeline_(std::move(pipeline)), options_(std::move(options)) {
  if (options_.uses_template) {
    prompt_ = pipeline_.prompt_info(options_.cache.enable_thinking);
    after_question_ = pipeline_.chat().frame("", {.enable_thinking = options_.cache.enable_thinking}).after_question;
  } else {
    prompt_.encode = [tokenizer = pipeline_.tokenizer()](std::string_view text) {
      return tokenizer.encode_continuation(text);
    };
  }
  for (const AnyPress& press : presses) {
    if (press) recorded_.include(press->needs());
  }
}

std::vector<TokenId> Evaluator::context_of(const Sample& sample) const {
  if (sample.is_text()) return {sample.text_before.begin(), sample.text_before.end() - 1};
  return pipeline_.context_tokens(options_.query_aware ? sample.context + sample.question : sample.context,
                                  options_.cache.enable_thinking);
}

void Evaluator::check(const Sample& sample) const {
  const int64_t context_tokens = std::ssize(context_of(sample));
  if (!sample.is_text()) {
    return PromptEncoder(pipeline_).check_fit(sample.place, context_tokens, options_.query_aware ? "" : sample.question,
                                              sample.answer_prefix, options_.cache.enable_thinking);
  }
  const int64_t tokens = context_tokens + std::ssize(sample.text_after);
  const int64_t limit = pipeline_.model().info()->max_positions;
  if (tokens > limit) fail("{}: it has {} tokens, but the model's maximum length is {}", sample.place, tokens, limit);
}

bool Evaluator::records_fit() const {
  const ModelInfo& model = *pipeline_.model().info();
  const int64_t tokens = std::ssize(context_);
  const int64_t floats = std::min(recorded_.step_queries(), tokens) * model.query_heads * model.head_dim +
                         (recorded_.hidden_states > 0 ? tokens * model.hidden_size : 0);
  return 4 * floats * std::ssize(model.layers) <= max_recorded_bytes;
}

bool Evaluator::can_share(const AnyPress& press) const {
  const bool needs_records = press && press->needs().queries + press->needs().hidden_states > 0;
  return options_.cache.prefill_chunk == 0 && !options_.cache.session.cache_type && (!needs_records || records_fit());
}

Session Evaluator::from_recording(const AnyPress& press) const {
  Session session = whole_->fork_with(press);
  pipeline_.model().finish_context(session, context_, prompt_);
  return session;
}

Session Evaluator::compress(const AnyPress& press) const {
  if (can_share(press)) return from_recording(press);
  Session session(pipeline_.model().info(), press, options_.cache.session);
  pipeline_.model().prefill(session, context_, {options_.cache.prefill_chunk, prompt_});
  return session;
}

GenerationRequest Evaluator::request(Session session) const {
  const GenerateOptions generate{.max_new_tokens = sample_->max_new_tokens, .ignore_stop_tokens = sample_->is_text()};
  if (sample_->is_text())
    return {.session = std::move(session),
            .question = {sample_->text_before.back()},
            .options = generate,
            .forced = sample_->text_after};
  const PromptEncoder encoder(pipeline_);
  encoder.warn_of(sample_->context, session);
  encoder.warn_of(sample_->question, session);
  return pipeline_.request({std::move(session), options_.cache.enable_thinking},
                           options_.query_aware ? "" : sample_->question, {generate, sample_->answer_prefix});
}

Outcome Evaluator::answer(const Session& context,
                          const std::function<void(TokenId, const at::Tensor&)>& on_token) const {
  GenerationRequest asked = request(context.fork());
  asked.on_token = on_token;
  const Generation reply = generate(pipeline_.model(), std::move(asked));
  const int64_t tokens = std::ssize(reply.tokens);
  const AnyPress& press = context.press();
  const std::string text = sample_->is_text() ? "" : reply_text(pipeline_.tokenizer(), reply.tokens, reply.stopped);
  const double logprob = std::reduce(reply.logprobs.begin(), reply.logprobs.end(), 0.0) / static_cast<double>(tokens);
  return {.text = text,
          .grade = sample_->is_text() ? Grade{logprob} : grade(*sample_, text),
          .cache = press && !press->schedule().context ? reply.session.stats() : context.stats(),
          .compress_seconds = context.compress_seconds() + reply.session.compress_seconds(),
          // An answer of one token has no decoding step but its question's.
          .decode_steps = std::max<int64_t>(tokens - 1, 1),
          .decode_seconds = tokens > 1 ? reply.decode_seconds : reply.question_seconds,
          .warnings = reply.session.warnings()};
}

Grade Evaluator::grade(const Sample& sample, std::string_view reply) const {
  PromptThinking thinking = thinking_after(after_question_ + sample.answer_prefix);
  // A prefix begins the answer even where the template has opened the thinking, unless it opens that itself.
  if (thinking == PromptThinking::opened && !sample.answer_prefix.empty())
    thinking = thinking_after(sample.answer_prefix);
  const SplitReply parts = split_reply(reply, thinking);
  if (parts.thinking == SplitReply::Thinking::cut_off) return {.cut_off_thinking = true};
  return {sample.score(parts.answer)};
}

Outcome Evaluator::begin(const Sample& sample) {
  sample_ = &sample;
  if (std::vector<TokenId> context = context_of(sample); !whole_ || context != context_) {
    context_ = std::move(context);
    whole_.reset();
    whole_.emplace(pipeline_.model().info(), AnyPress(),
                   SessionOptions{.seed = options_.cache.session.seed, .record = records_fit() ? recorded_ : Needs()});
    pipeline_.model().prefill(*whole_, context_);
  }
  reference_tokens_.clear();
  reference_logprobs_.clear();
  const auto remember = [&](TokenId token, const at::Tensor& logprobs) {
    reference_tokens_.push_back(token);
    reference_logprobs_.push_back(logprobs);
  };
  // As the model alone would have it: sealed, and without what sliding windows leave behind.
  reference_ = answer(from_recording({}), remember);
  return reference_;
}

Outcome Evaluator::evaluate(const AnyPress& press) const {
  if (!press && can_share(press)) return reference_;
  const Session context = compress(press);
  // As long as the answer follows the reference, its distributions are the ones that KL needs.
  double sum = 0;
  size_t compared = 0;
  bool follows = true;
  const auto compare = [&](TokenId token, const at::Tensor& logprobs) {
    if (!follows || compared == reference_tokens_.size()) return;
    sum += divergence(reference_logprobs_[compared], logprobs);
    follows = token == reference_tokens_[compared++];
  };
  Outcome outcome = answer(context, compare);
  if (compared < reference_tokens_.size()) {
    std::tie(sum, compared, follows) = std::tuple(0, 0, true);
    GenerationRequest again = request(context.fork());
    again.forced = reference_tokens_;
    again.options.max_new_tokens = std::ssize(reference_tokens_);
    again.on_token = compare;
    generate(pipeline_.model(), std::move(again));
  }
  outcome.kl = sum / static_cast<double>(compared);
  return outcome;
}

}  // namespace kvpress::detail
