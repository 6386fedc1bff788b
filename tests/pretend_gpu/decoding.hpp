#pragma once

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

namespace kvpress::test {

/// A tiny family's shape with this many layers.
inline Model with_layers(const std::string& family, int64_t layers, bool cuda_graphs = true) {
  const TemporaryFolder folder;
  copy_model(family, folder.path(), {{"num_hidden_layers", layers}, {"layer_types", nullptr}});
  return Model::with_random_weights(folder.path(),
                                    {.dtype = at::kBFloat16, .devices = {device()}, .cuda_graphs = cuda_graphs});
}

/// Of one step of an engine that has been decoding `batch` forks of `context` for a while.
inline pretend_gpu::Counts counts_of_decoding(const Model& model, const Session& context, int64_t batch,
                                              GenerateOptions options = {}) {
  options.ignore_stop_tokens = true;
  Engine engine(model, {.batch_size = batch, .prefill_tokens_per_step = 0});
  for (int64_t i = 0; i < batch; ++i) engine.submit({context.fork(), random_tokens(1, i), options});
  for (int step = 0; step < 3; ++step) engine.step();  // The questions, a graph's recording, and its check
  pretend_gpu::take_counts();
  const std::vector<Event> events = engine.step();
  pretend_gpu::Counts counts = pretend_gpu::take_counts();
  REQUIRE(std::ssize(events) == batch);
  for (const Event& event : events) REQUIRE(std::holds_alternative<Event::Token>(event.what));
  return counts;
}

/// Feeds the same tokens whatever the logits are, to the first `sizes[i]` sessions in step i. Returns all logits.
inline at::Tensor logits_of_steps(const Model& model, std::span<Session> sessions, const std::vector<int64_t>& sizes) {
  std::vector<at::Tensor> logits;
  for (const int64_t size : sizes) {
    const std::vector<TokenId> tokens = random_tokens(size, logits.size());
    std::vector<Model::Feed> batch;
    for (int64_t i = 0; i < size; ++i) batch.push_back({&sessions[i], {&tokens[i], 1}, Phase::generated});
    logits.push_back(model.forward(batch));
  }
  return at::cat(logits);
}

}  // namespace kvpress::test
