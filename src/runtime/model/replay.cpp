#include "model/replay.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <bit>
#include <kvpress/core/upload.hpp>
#include <numeric>

#include "core/device_stopwatch.hpp"
#include "core/no_autograd.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress::detail {
namespace {

/// Up to this many rows, a product's time is that of reading its weights, so padding is nearly free.
constexpr int64_t most_free_rows = 64;

int64_t bucket_rows(int64_t sequences) {
  if (sequences <= most_free_rows) return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(sequences)));
  return (sequences + most_free_rows - 1) / most_free_rows * most_free_rows;
}

void upload_tokens(std::span<const TokenId> tokens, const at::Tensor& target) {
  const at::Tensor padded = at::zeros(target.sizes(), at::kLong);
  std::ranges::copy(tokens, padded.data_ptr<int64_t>());
  upload_into(target, padded);
}

void catch_up(PlannedStep& planned, const Decoder& decoder, const Workspace& space, int64_t sequences) {
  const WantedActivations wanted = planned.wanted_activations();
  const auto copy_if = [&](bool is_wanted, const at::Tensor& by_layer) {
    return is_wanted ? by_layer.narrow(1, 0, sequences).clone(at::MemoryFormat::Contiguous) : at::Tensor();
  };
  const at::Tensor projections = copy_if(wanted.heads, space.projections);
  const at::Tensor inputs = copy_if(wanted.hidden_states, space.attention_inputs);
  planned.catch_up([&](int64_t layer) {
    if (!wanted.heads) return Activations();
    return decoder.activations(decoder.weights.layers[layer], inputs.defined() ? inputs[layer] : inputs,
                               projections[layer]);
  });
}

}  // namespace

at::Tensor Replayer::run(const Decoder& decoder, Step& step, std::span<const TokenId> tokens) {
  PlannedStep planned = plan_and_pass(decoder, step, tokens);
  const NoAutograd no_autograd;
  if (!warning_.empty()) planned.warn(warning_);
  catch_up(planned, decoder, largest_, std::ssize(tokens));
  return largest_.logits.narrow(0, 0, std::ssize(tokens));
}

Replayer::Bucket& Replayer::bucket_for(const ModelConfig& config, int64_t rows) {
  if (rows > largest_.rows()) {
    buckets_.clear();
    largest_ = {};
    largest_ = Workspace::for_rows(config, rows);
  }
  Bucket& bucket = buckets_[rows];
  if (bucket.space.rows() == 0) bucket.space = largest_.first_rows(rows);
  return bucket;
}

PlannedStep Replayer::plan_and_pass(const Decoder& decoder, Step& step, std::span<const TokenId> tokens) {
  const c10::InferenceMode ordinary_tensors(false);  // What is made here outlives the caller's mode.
  const NoAutograd no_autograd;
  const int64_t rows = bucket_rows(std::ssize(tokens));
  Bucket& bucket = bucket_for(decoder.config, rows);
  upload_tokens(tokens, bucket.space.tokens);
  // Planning that throws may have moved buffers too.
  std::function<void()> graph = std::exchange(bucket.graph, nullptr);
  PlannedStep planned(step, bucket.buffers, rows);
  if (!planned.has_new_buffers()) bucket.graph = std::move(graph);
  if (const at::Tensor scales = decoder.query_scales(step.positions()); scales.defined())
    upload_into(bucket.space.query_scales, scales);

  pass(bucket, [&] {
    std::vector<int64_t> all_rows(rows);
    std::iota(all_rows.begin(), all_rows.end(), 0);
    decoder.run(step, {}, all_rows, {}, bucket.space);
  });
  return planned;
}

void Replayer::pass(Bucket& bucket, const std::function<void()>& eager) {
  if (!uses_graphs_) {
    eager();
  } else if (!bucket.graph) {
    record(bucket, eager);
  } else if (!bucket.is_checked) {
    check(bucket, eager);
  } else {
    bucket.graph();
  }
}

void Replayer::record(Bucket& bucket, const std::function<void()>& eager) {
  eager();  // Besides this step's work, it loads every kernel, which a capture may not.
  try {
    if (!recorder_) recorder_ = ops::cuda::backend()->graph_recorder(bucket.space.logits.device());
    bucket.graph = recorder_->record(eager);
    bucket.is_checked = false;
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();
    give_up(fmt::format("could not be recorded ({})", reason.substr(0, reason.find('\n'))));
  }
}

/// The graph goes first, so it finds nothing of this step done. The decoder then overwrites all that it wrote.
void Replayer::check(Bucket& bucket, const std::function<void()>& eager) {
  const at::Tensor bits = bucket.space.logits.view(at::kInt);
  bucket.graph();
  const at::Tensor replayed = bits.clone();
  eager();
  bucket.is_checked = replayed.equal(bits);
  if (!bucket.is_checked) give_up("gave other logits than the step itself");
}

void Replayer::give_up(const std::string& reason) {
  uses_graphs_ = false;
  warning_ =
      fmt::format("a CUDA graph of the decoding step {}, so decoding goes on without graphs, more slowly", reason);
  for (auto& entry : buckets_) entry.second.graph = nullptr;
}

void ReplayerPool::lend(at::Device device, const std::function<void(Replayer&)>& work) {
  std::unique_ptr<Replayer> replayer = take();
  try {
    work(*replayer);
  } catch (...) {
    wait_for(device);  // The next borrower may use another stream.
    give_back(std::move(replayer));
    throw;
  }
  give_back(std::move(replayer));
}

std::unique_ptr<Replayer> ReplayerPool::take() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return std::make_unique<Replayer>(uses_graphs_);
  std::unique_ptr<Replayer> replayer = std::move(idle_.back());
  idle_.pop_back();
  return replayer;
}

void ReplayerPool::give_back(std::unique_ptr<Replayer> replayer) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(replayer));
}

}  // namespace kvpress::detail
