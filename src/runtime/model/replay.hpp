#pragma once

#include <map>
#include <mutex>

#include "model/decoder.hpp"
#include "ops/gpu_ops.hpp"
#include "session/planned_step.hpp"

namespace kvpress::detail {

/// Runs one decoding step at a time on a GPU, in memory that it keeps, and as a CUDA graph.
///
/// A size of batch is recorded in its first step. In its second, with other tokens and other lengths, both the graph
/// and the decoder run, and only if they give the same bits does the graph go on alone.
class Replayer {
 public:
  explicit Replayer(bool uses_graphs) : uses_graphs_(uses_graphs) {}

  /// For a step that PlannedStep can take, with a token for each sequence. Returns float32 [sequences, vocab] on the
  /// device, which the next call overwrites.
  at::Tensor run(const Decoder& decoder, Step& step, std::span<const TokenId> tokens);

 private:
  /// Batches are padded to a few sizes, as each has its own graph.
  struct Bucket {
    Workspace space;
    StepBuffers buffers;
    std::function<void()> graph;
    bool is_checked = false;
  };

  Bucket& bucket_for(const ModelConfig& config, int64_t rows);
  PlannedStep plan_and_pass(const Decoder& decoder, Step& step, std::span<const TokenId> tokens);
  void pass(Bucket& bucket, const std::function<void()>& eager);
  void record(Bucket& bucket, const std::function<void()>& eager);
  void check(Bucket& bucket, const std::function<void()>& eager);
  void give_up(const std::string& reason);

  bool uses_graphs_;
  std::string warning_;  ///< Why it has given graphs up
  std::unique_ptr<ops::GraphRecorder> recorder_;
  Workspace largest_;  ///< The buckets have views of it.
  std::map<int64_t, Bucket> buckets_;
};

/// A model's replayers: one for each of the threads that have stepped at the same time.
class ReplayerPool {
 public:
  explicit ReplayerPool(bool uses_graphs) : uses_graphs_(uses_graphs) {}

  /// Lends one to `work`, which must have waited for `device` if it returns.
  void lend(at::Device device, const std::function<void(Replayer&)>& work);

 private:
  std::unique_ptr<Replayer> take();
  void give_back(std::unique_ptr<Replayer> replayer);

  bool uses_graphs_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Replayer>> idle_;
};

}  // namespace kvpress::detail
