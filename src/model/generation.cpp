#include <ATen/ATen.h>

#include <list>

#include "core/fail.hpp"
#include "core/stopwatch.hpp"
#include "model/sampler.hpp"

namespace kvpress {
namespace {

using detail::fail;

bool has_lost_entries(const Session& session) {
  const CacheStats stats = session.stats();
  if (stats.entries < stats.entries_without_press) return true;
  if (stats.entries == stats.tokens * stats.heads) return false;
  // For a few steps, entries that have left a sliding window may stay in the room that evictions made.
  const KeptTokens kept = session.kept();
  for (size_t layer = 0; layer < kept.size(); ++layer) {
    const int64_t first_visible = session.model()->layers[layer].first_visible(stats.tokens);
    const auto is_stale = [&](const auto& head) { return !head.empty() && head.front() < first_visible; };
    if (std::ranges::any_of(kept[layer], is_stale)) return true;
  }
  return false;
}

class Sequence {
 public:
  Sequence(const Model& model, int64_t request_index, GenerationRequest request)
      : index(request_index),
        result{std::move(request.session)},
        model_(model),
        options_(request.options),
        on_token_(std::move(request.on_token)),
        forced_(std::move(request.forced)),
        sampler_(request.options) {
    options_.validate();
    for (const TokenId token : forced_) {
      if (token < 0 || token >= model.vocab_size())
        fail("the forced token {} is outside the model's vocabulary", token);
    }
    finished = options_.max_new_tokens == 0;
    if (!finished) ask(request.question, request.closing_tokens);
  }

  /// `logits` is [vocab].
  void choose(const at::Tensor& logits) {
    const std::span values(logits.const_data_ptr<float>(), logits.numel());
    const size_t step = result.tokens.size();
    const TokenId token = step < forced_.size() ? forced_[step] : sampler_.choose(values, result.tokens);
    const at::Tensor logprobs = logits.log_softmax(0);
    result.tokens.push_back(token);
    result.logprobs.push_back(logprobs.const_data_ptr<float>()[token]);
    result.stopped = !options_.ignore_stop_tokens && std::ranges::count(model_.stop_tokens(), token) > 0;
    const bool complete = result.stopped || std::ssize(result.tokens) == options_.max_new_tokens;
    finished = complete || result.session.tokens_seen() >= model_.info()->max_positions;
    if (finished && !complete) {
      result.session.warn(
          fmt::format("an answer is cut off at the model's maximum length of {} tokens", model_.info()->max_positions));
    }
    if (finished) warn_if_idle();
    if (on_token_) on_token_(token, logprobs);
  }

  int64_t index;
  Generation result;
  bool finished = false;

 private:
  /// The session itself has warned of a press that acts on the context alone.
  void warn_if_idle() {
    const AnyPress& press = result.session.press();
    if (!press || !(press->schedule().decoding || press->schedule().question)) return;
    if (press->target() && press->target()->as_ratio() == 0.0) return;
    if (has_lost_entries(result.session)) return;
    result.session.warn(fmt::format("{} had evicted nothing by the end of an answer", press->press_name()));
  }

  /// Questions run alone, so that what shares the batch cannot change how their products are rounded.
  void ask(std::span<const TokenId> question, int64_t closing_tokens) {
    if (question.empty()) fail("generation needs at least one token to continue from");
    const detail::Stopwatch watch;
    const AnyPress& press = result.session.press();
    Phase phase = Phase::question;
    if (press && press->schedule().question && closing_tokens > 0 && closing_tokens < std::ssize(question)) {
      model_.forward(result.session, question.first(question.size() - closing_tokens), phase, Logits::none);
      question = question.last(closing_tokens);
      phase = Phase::generated;
    }
    choose(model_.forward(result.session, question, phase)[0]);
    result.question_seconds = watch.seconds();
  }

  const Model& model_;
  GenerateOptions options_;
  std::function<void(TokenId, const at::Tensor&)> on_token_;
  std::vector<TokenId> forced_;
  detail::Sampler sampler_;
};

void decode_step(const Model& model, std::list<Sequence>& active) {
  const detail::Stopwatch watch;
  std::vector<Model::Feed> batch;
  for (Sequence& sequence : active) {
    batch.push_back({&sequence.result.session, std::span(sequence.result.tokens).last(1), Phase::generated});
  }
  const at::Tensor logits = model.forward(batch);
  int64_t row = 0;
  for (Sequence& sequence : active) sequence.choose(logits[row++]);
  const double seconds = watch.seconds();
  for (Sequence& sequence : active) sequence.result.decode_seconds += seconds;
}

}  // namespace

void GenerateOptions::validate() const {
  if (max_new_tokens < 0) fail("the number of new tokens cannot be {}", max_new_tokens);
  if (!(temperature >= 0) || std::isinf(temperature))
    fail("the temperature must be 0 or more, but got {}", temperature);
  if (!(top_p > 0 && top_p <= 1)) fail("top-p must be in (0, 1], but got {}", top_p);
  if (top_k < 0) fail("top-k must be 0 or more, but got {}", top_k);
  if (!(repetition_penalty >= 0.01 && repetition_penalty <= 100)) {
    fail("the repetition penalty must be in [0.01, 100], but got {}", repetition_penalty);
  }
}

void generate_batch(const Model& model, int64_t batch_size,
                    const std::function<std::optional<GenerationRequest>()>& next,
                    const std::function<void(int64_t, Generation)>& done) {
  if (batch_size < 1) fail("the batch size must be at least 1, but got {}", batch_size);
  std::list<Sequence> active;
  int64_t requests = 0;
  for (bool more = true; more || !active.empty();) {
    if (more && std::ssize(active) < batch_size) {
      std::optional<GenerationRequest> request = next();
      more = request.has_value();
      if (more) active.emplace_back(model, requests++, std::move(*request));
    } else {
      decode_step(model, active);
    }
    for (Sequence& sequence : active) {
      if (sequence.finished) done(sequence.index, std::move(sequence.result));
    }
    active.remove_if([](const Sequence& sequence) { return sequence.finished; });
  }
}

Generation generate(const Model& model, GenerationRequest request) {
  std::optional<GenerationRequest> waiting(std::move(request));
  std::optional<Generation> result;
  generate_batch(
      model, 1, [&] { return std::exchange(waiting, std::nullopt); },
      [&](int64_t, Generation generation) { result = std::move(generation); });
  return std::move(*result);
}

}  // namespace kvpress
