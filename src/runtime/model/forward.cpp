#include "model/forward.hpp"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <numeric>

#include "core/fail.hpp"
#include "model/model_parts.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress::detail {
namespace {

std::exception_ptr non_finite_logits(const Model& model, const Session& session) {
  return std::make_exception_ptr(InputError(
      fmt::format("the model gave non-finite logits (NaN or infinity) after {} tokens; a weight may be damaged{}",
                  session.tokens_seen(), model.info()->dtype == at::kHalf ? ", or float16 may overflow" : "")));
}

bool are_finite(const at::Tensor& logits) { return std::isfinite(logits.sum().item<float>()); }

/// Null if the host has to choose.
const ops::GpuOps* sampling_kernel(const Model& model) {
  const ops::GpuOps* const gpu = ops::gpu_ops_for(model.info()->layers.back().device);
  return gpu != nullptr && model.vocab_size() <= ops::cuda::backend()->max_sampled_vocabulary ? gpu : nullptr;
}

/// Flat: each sequence's token and log-probability, and then the logits of those that want all.
at::Tensor choices_and_logits(const ops::GpuOps& gpu, const at::Tensor& logits,
                              std::span<const TokenRequest> requests) {
  std::vector<ops::Draw> draws;
  for (const TokenRequest& request : requests) draws.push_back(request.draw);
  std::vector<at::Tensor> pieces{gpu.sample(logits, draws).flatten()};
  for (int64_t row = 0; row < std::ssize(requests); ++row) {
    if (requests[row].wants_all_logprobs) pieces.push_back(logits[row]);
  }
  return pieces.size() == 1 ? pieces[0] : at::cat(pieces);
}

}  // namespace

NextToken next_token(const at::Tensor& logits, const ops::Draw& draw) {
  const TokenId token = ops::reference::choose(std::span(logits.const_data_ptr<float>(), logits.numel()), draw);
  const at::Tensor logprobs = logits.log_softmax(0);
  return {.token = token, .logprob = logprobs.const_data_ptr<float>()[token], .all_logprobs = logprobs};
}

Step::Outcome Forward::run(const Model& model, std::span<const Model::Feed> batch, Logits which,
                           const std::function<at::Tensor(const at::Tensor&)>& to_read, const Pause& pause) {
  std::vector<Step::Sequence> sequences;
  std::vector<TokenId> tokens;
  std::vector<int64_t> rows;
  for (const Model::Feed& feed : batch) {
    model.check(*feed.session, feed.tokens);
    sequences.push_back({feed.session, std::ssize(feed.tokens), feed.phase});
    tokens.insert(tokens.end(), feed.tokens.begin(), feed.tokens.end());
    if (which == Logits::last) rows.push_back(std::ssize(tokens) - 1);
    while (which == Logits::all && rows.size() < tokens.size()) rows.push_back(std::ssize(rows));
  }
  const Model::Parts& parts = *model.parts_;
  Step step(sequences);
  step.remember(tokens);
  if (rows.empty() || !parts.decoder.can_replay() || !PlannedStep::is_possible(step))
    return step.finish_each(to_read(parts.decoder.run(step, {.tokens = tokens}, rows, pause)));
  Step::Outcome outcome;
  parts.replayers.lend(parts.info->layers[0].device, [&](Replayer& replayer) {
    outcome = step.finish_each(to_read(replayer.run(parts.decoder, step, tokens)));
  });
  return outcome;
}

Step::Outcome Forward::logits(const Model& model, std::span<const Model::Feed> batch, Logits which,
                              const Pause& pause) {
  Step::Outcome outcome = run(model, batch, which, std::identity(), pause);
  if (!outcome.result.defined() || are_finite(outcome.result)) return outcome;
  for (int64_t i = 0, row = 0; i < std::ssize(batch); ++i) {
    const int64_t own_rows = which == Logits::all ? std::ssize(batch[i].tokens) : 1;
    if (!outcome.failures[i] && !are_finite(outcome.result.narrow(0, row, own_rows)))
      outcome.failures[i] = non_finite_logits(model, *batch[i].session);
    row += own_rows;
  }
  return outcome;
}

at::Tensor Forward::alone(const Model& model, const Model::Feed& feed, Logits which, const Pause& pause) {
  const Step::Outcome outcome = logits(model, {&feed, 1}, which, pause);
  if (outcome.failures[0]) std::rethrow_exception(outcome.failures[0]);
  return outcome.result;
}

at::Tensor Forward::in_blocks(const Model& model, const Model::Feed& feed, const Pause& pause,
                              const std::function<void(const at::Tensor&)>& visit) {
  constexpr int64_t block_rows = 32;  // Each block reads all of the head's weights.
  model.check(*feed.session, feed.tokens);
  std::vector<int64_t> rows(feed.tokens.size());
  std::iota(rows.begin(), rows.end(), 0);
  const Decoder& decoder = model.parts_->decoder;
  Step step(*feed.session, std::ssize(rows), feed.phase);
  step.remember(feed.tokens);
  const at::Tensor hidden = decoder.run_layers(step, {.tokens = feed.tokens}, rows, pause);
  step.finish();
  at::Tensor logits;
  for (const at::Tensor& block : hidden.split(block_rows)) {
    logits.reset();
    logits = decoder.logits_of(block).cpu();
    if (!are_finite(logits)) std::rethrow_exception(non_finite_logits(model, *feed.session));
    visit(logits);
  }
  return logits;
}

std::vector<NextToken> Forward::next_tokens(const Model& model, std::span<const Model::Feed> batch,
                                            std::span<const TokenRequest> requests) {
  std::vector<NextToken> next(batch.size());
  const ops::GpuOps* const gpu = sampling_kernel(model);
  if (gpu == nullptr) {
    const Step::Outcome outcome = logits(model, batch, Logits::last);
    at::parallel_for(0, std::ssize(batch), 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        next[row].failure = outcome.failures[row];
        if (!next[row].failure) next[row] = next_token(outcome.result[row], requests[row].draw);
      }
    });
    return next;
  }

  const Step::Outcome outcome =
      run(model, batch, Logits::last, [&](const at::Tensor& all) { return choices_and_logits(*gpu, all, requests); });
  const float* const choices = outcome.result.const_data_ptr<float>();
  at::Tensor wanted_logits = outcome.result.slice(0, 2 * std::ssize(batch));
  for (size_t row = 0; row < batch.size(); ++row) {
    NextToken& own = next[row];
    own = {.token = static_cast<TokenId>(choices[2 * row]), .logprob = choices[2 * row + 1]};
    own.failure = outcome.failures[row];
    if (!own.failure && std::isnan(own.logprob)) own.failure = non_finite_logits(model, *batch[row].session);
    if (!requests[row].wants_all_logprobs) continue;
    own.all_logprobs = wanted_logits.slice(0, 0, model.vocab_size()).log_softmax(0);
    own.logprob = own.all_logprobs.const_data_ptr<float>()[own.token];
    wanted_logits = wanted_logits.slice(0, model.vocab_size());
  }
  return next;
}

}  // namespace kvpress::detail
