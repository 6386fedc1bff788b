#include "sweep/evaluator.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "prompt/document_prompt.hpp"
#include "session/rounding_schedule.hpp"
#include "store/driver.hpp"

namespace kvpress::detail {
namespace {

/// For the uncompressed model's log-probabilities, over all questions about a context. The rest are computed again.
constexpr int64_t max_reference_bytes = int64_t{1} << 30;

std::optional<double> mean_expected_kl(std::span<const Choice> choices) {
  double sum = 0;
  double exams = 0;
  for (const Choice& choice : choices) {
    sum += choice.expected_kl.value_or(0);
    exams += choice.expected_kl ? 1 : 0;
  }
  return exams > 0 ? std::optional(sum / exams) : std::nullopt;
}

/// A prefix begins the answer even where the template has opened the thinking, unless it opens that itself.
PromptThinking thinking_at_reply(const std::string& after_question, const std::string& answer_prefix) {
  const PromptThinking thinking = thinking_after(after_question + answer_prefix);
  return thinking == PromptThinking::opened && !answer_prefix.empty() ? thinking_after(answer_prefix) : thinking;
}

}  // namespace

Evaluator::Evaluator(Pipeline pipeline, std::span<Sample> samples, std::span<const AnyPress> presses,
                     EvaluationOptions options, Notify warn)
    : pipeline_(std::move(pipeline)), samples_(samples), options_(std::move(options)), warn_(std::move(warn)) {
  options_.cache.enable_thinking = samples.front().problem != nullptr;
  if (samples.front().is_text()) {  // It needs no working chat template.
    prompt_.encode = [tokenizer = pipeline_.tokenizer()](std::string_view text) {
      return tokenizer.encode_continuation(text);
    };
  } else {
    prompt_ = pipeline_.prompt_info(options_.cache.enable_thinking);
    const PromptFrame frame = pipeline_.chat().frame("", {.enable_thinking = options_.cache.enable_thinking});
    for (Sample& sample : samples) sample.thinking = thinking_at_reply(frame.after_question, sample.answer_prefix);
  }
  for (const AnyPress& press : presses) {
    if (press) recorded_.include(press->needs());
  }
}

std::vector<TokenId> Evaluator::context_of(const Sample& sample) const {
  if (sample.is_text()) return {sample.text_before.begin(), sample.text_before.end() - 1};
  return pipeline_.context_tokens(options_.query_aware ? *sample.context + sample.question : *sample.context,
                                  options_.cache.enable_thinking);
}

void Evaluator::check(std::span<const int64_t> group) const {
  const int64_t context_tokens = std::ssize(context_of(samples_[group.front()]));
  for (const int64_t member : group) {
    const Sample& sample = samples_[member];
    if (!sample.is_text()) {
      DocumentPrompt(pipeline_, options_.cache.enable_thinking)
          .check_fit(sample.place, context_tokens, options_.query_aware ? "" : sample.question, sample.answer_prefix);
      continue;
    }
    const int64_t tokens = context_tokens + std::ssize(sample.text_after);
    const int64_t limit = pipeline_.model().info()->max_positions;
    if (tokens > limit) fail("{}: it has {} tokens, but the model's maximum length is {}", sample.place, tokens, limit);
  }
}

std::vector<std::vector<int64_t>> Evaluator::groups() const {
  using Compressed = std::pair<std::string_view, std::string_view>;
  std::map<Compressed, size_t> places;
  std::vector<std::vector<int64_t>> groups;
  for (int64_t i = 0; i < std::ssize(samples_); ++i) {
    const Sample& sample = samples_[i];
    const Compressed text{*sample.context, options_.query_aware ? std::string_view(sample.question) : ""};
    const size_t place = sample.is_text() ? groups.size() : places.try_emplace(text, groups.size()).first->second;
    if (place == groups.size()) groups.emplace_back();
    groups[place].push_back(i);
  }
  return groups;
}

GenerationRequest Evaluator::request(const Session& context, size_t question) const {
  const Sample& sample = *questions_[question].sample;
  Session session = context.fork();
  const GenerateOptions generate{.max_new_tokens = sample.max_new_tokens, .ignore_stop_tokens = sample.is_text()};
  if (sample.is_text())
    return {.session = std::move(session),
            .question = {sample.text_before.back()},
            .options = generate,
            .forced = sample.text_after};
  return pipeline_.request({std::move(session), options_.cache.enable_thinking},
                           options_.query_aware ? "" : sample.question, {generate, sample.answer_prefix});
}

Outcome Evaluator::outcome_of(const Session& context, const Sample& sample, const Generation& reply) const {
  const AnyPress& press = context.press();
  // A problem's cache is mostly its answer's, so all lines are sized at the same moment.
  const bool is_sized_at_end = sample.problem || (press && !press->schedule().context);
  const CacheStats cache = is_sized_at_end ? reply.session.stats() : context.stats();
  Outcome outcome{.expected_kl = mean_expected_kl(context.choices()),
                  .context_tokens = cache.tokens,
                  .cache_bytes = cache.bytes,
                  .measured_ratio = cache.compression_ratio(),
                  .compress_seconds = context.compress_seconds() + reply.session.compress_seconds()};
  if (sample.is_text()) {
    outcome.score =
        std::reduce(reply.logprobs.begin(), reply.logprobs.end(), 0.0) / static_cast<double>(reply.tokens.size());
  } else {
    outcome.text = reply_text(pipeline_.tokenizer(), reply.tokens, reply.stopped);
    outcome.hit_token_limit = !reply.stopped;
  }
  std::ranges::for_each(reply.session.warnings(), warn_);
  return outcome;
}

/// The first question is answered alone, and gives all of them its speed, which so does not depend on the batches.
void Evaluator::answer(const Session& context, std::span<const size_t> questions, const OnToken& on_token,
                       const OnBatch& done) const {
  int64_t timed_steps = 0;
  double timed_seconds = 0;
  while (!questions.empty()) {
    const bool is_timed = timed_steps == 0;
    const auto batch = questions.first(is_timed ? 1 : std::min(std::ssize(questions), options_.batch_size));
    questions = questions.subspan(batch.size());

    std::vector<double> watching_seconds;  // For each token: the engine's clock runs during on_token.
    const auto start = [&](size_t place) {
      GenerationRequest asked = request(context, batch[place]);
      asked.on_token = [&, place](TokenId token, const at::Tensor& logprobs) {
        const Stopwatch watch;
        on_token(batch[place], token, logprobs);
        if (options_.cache.progress) options_.cache.progress(1);
        watching_seconds.push_back(watch.seconds());
      };
      return asked;
    };
    std::vector<Outcome> outcomes(batch.size());
    generate_each(pipeline_.model(), batch.size(), std::ssize(batch), start,
                  [&](int64_t place, const Generation& reply) {
                    if (is_timed) {
                      // An answer of one token has no decoding step but its question's.
                      timed_steps = std::max<int64_t>(std::ssize(reply.tokens) - 1, 1);
                      timed_seconds = (reply.tokens.size() > 1 ? reply.decode_seconds : reply.question_seconds) -
                                      std::reduce(watching_seconds.end() - timed_steps, watching_seconds.end());
                    }
                    outcomes[place] = outcome_of(context, *questions_[batch[place]].sample, reply);
                    outcomes[place].decode_steps = timed_steps;
                    outcomes[place].decode_seconds = timed_seconds;
                  });
    done(batch, outcomes);
  }
}

void Evaluator::begin(std::span<const int64_t> questions, const OnOutcome& done) {
  questions_.clear();
  uncompressed_.reset();
  const Model& model = pipeline_.model();
  const Sample& first = samples_[questions.front()];
  std::vector<TokenId> context = context_of(first);
  SessionOptions session = with_cache_type(options_.cache.session, std::nullopt);
  if (options_.keep_prompt)
    session.protected_tokens = std::ssize(context) + (first.problem ? std::ssize(prompt_.closing) : 0);
  prefill_.emplace(
      model, std::move(context), recorded_, session,
      PrefillOptions{.chunk = options_.cache.prefill_chunk, .prompt = prompt_, .progress = options_.cache.progress});
  uncompressed_ = prefill_->uncompressed();

  std::vector<size_t> all(questions.size());
  std::iota(all.begin(), all.end(), 0);
  for (const size_t i : all)
    questions_.push_back({&samples_[questions[i]], {.ask = [this, i] { return request(*uncompressed_, i); }}, {}});
  const int64_t kept_rows = max_reference_bytes / (model.vocab_size() * int64_t{sizeof(float)} * std::ssize(questions));
  const auto remember = [&](size_t question, TokenId token, const at::Tensor& logprobs) {
    ReferenceAnswer& reference = questions_[question].reference;
    reference.tokens.push_back(token);
    if (std::ssize(reference.logprobs) < kept_rows) reference.logprobs.push_back(logprobs);
  };
  answer(*uncompressed_, all, remember, [&](std::span<const size_t> batch, std::span<Outcome> outcomes) {
    for (size_t i = 0; i < batch.size(); ++i) {
      questions_[batch[i]].uncompressed = outcomes[i];
      done(batch[i], outcomes[i]);
    }
  });
}

/// Feeds the reference answer where the press's own answer left it. Like the engine's prompts, each forced pass runs
/// alone, so that its batch cannot change how it is rounded.
void Evaluator::complete_divergences(const Session& context, std::span<const size_t> questions,
                                     std::span<Divergence> divergences) const {
  const Schedule schedule = context.press() ? context.press()->schedule() : Schedule();
  const bool is_quantized = context.is_quantized();  // A press may have chosen that.
  std::vector<GenerationRequest> stepwise;
  for (const size_t question : questions) {
    Divergence& divergence = divergences[question];
    if (divergence.is_complete()) continue;
    const std::vector<TokenId>& reference = questions_[question].reference.tokens;
    GenerationRequest again = request(context, question);
    const int64_t fed = std::ssize(again.question) + std::ssize(reference) - 1;
    // A quantized cache rounds between steps, so longer steps would leave it more exact than the answer found it.
    const bool is_rounded = is_quantized && fed > rounding_interval;
    if (!schedule.decoding && !schedule.question && !is_rounded && fed <= context.room()) {
      ForcedPass pass(pipeline_.model(), std::move(again), reference);
      while (!divergence.is_complete()) divergence.add(pass.logprobs(divergence.compared()));
      continue;
    }
    again.forced = reference;
    again.options.max_new_tokens = std::ssize(reference);
    again.on_token = [&divergence, index = int64_t{0}](TokenId, const at::Tensor& logprobs) mutable {
      if (index++ == divergence.compared()) divergence.add(logprobs);
    };
    stepwise.push_back(std::move(again));
  }
  const auto take = [&](size_t place) { return std::move(stepwise[place]); };
  generate_each(pipeline_.model(), stepwise.size(), std::ssize(questions), take, [](int64_t, const Generation&) {});
}

void Evaluator::evaluate(const AnyPress& press, std::optional<CacheType> type, std::span<const size_t> questions,
                         const OnOutcome& done) {
  if (!press && !type && prefill_->can_serve(press, type)) {
    for (const size_t question : questions) done(question, questions_[question].uncompressed);
    return;
  }
  const Session context = prefill_->compress(press, type);
  std::vector<Divergence> divergences;
  divergences.reserve(questions_.size());
  for (const Question& question : questions_) divergences.emplace_back(pipeline_.model(), question.reference);

  // As long as an answer follows the reference, its distributions are the ones that KL needs.
  std::vector<bool> follows(questions_.size(), true);
  const auto compare = [&](size_t question, TokenId token, const at::Tensor& logprobs) {
    Divergence& divergence = divergences[question];
    if (!follows[question] || divergence.is_complete()) return;
    follows[question] = token == questions_[question].reference.tokens[divergence.compared()];
    divergence.add(logprobs);
  };
  answer(context, questions, compare, [&](std::span<const size_t> batch, std::span<Outcome> outcomes) {
    complete_divergences(context, batch, divergences);
    for (size_t i = 0; i < batch.size(); ++i) {
      outcomes[i].kl = divergences[batch[i]].mean();
      divergences[batch[i]].release_memory();
      done(batch[i], outcomes[i]);
    }
  });
}

}  // namespace kvpress::detail
