#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <kvpress/session/step.hpp>

#include "support/models.hpp"

namespace kvpress::test {

/// A model of a user's own, whose middle layer has other heads, of another size, and a scale of its own. Its
/// activations are random, and depend on the layer and the step's first position alone.
struct MixedModel {
  explicit MixedModel(int64_t outer_window = 0) {
    const LayerInfo outer{Rope::standard(32, 1e4), outer_window, device()};
    const LayerInfo middle{.rope = Rope::standard(64, 1e5),
                           .device = device(),
                           .query_heads = 3,
                           .kv_heads = 1,
                           .head_dim = 64,
                           .attention_scale = 0.2};
    info = std::make_shared<const ModelInfo>(ModelInfo{
        .layers = {outer, middle, outer}, .query_heads = 4, .kv_heads = 2, .head_dim = 32, .hidden_size = 96});
  }

  Activations activations(int64_t layer, int64_t first_position, int64_t tokens) const {
    const at::Generator random = at::detail::createCPUGenerator(3 * first_position + layer);
    const auto draw = [&](at::IntArrayRef sizes) { return at::randn(sizes, random, at::kFloat).to(device()); };
    const auto [query_heads, kv_heads, dim] = info->shape_of(layer);
    return {draw({tokens, query_heads, dim}), draw({tokens, kv_heads, dim}), draw({tokens, kv_heads, dim}),
            draw({tokens, 96}), draw({96, query_heads * dim})};
  }

  /// [tokens, the outputs of all layers]
  at::Tensor run(Step& step) const {
    const auto first = step.positions()[0].item<int64_t>();
    std::vector<at::Tensor> outputs;
    for (int64_t layer = 0; layer < 3; ++layer)
      outputs.push_back(step.attend(layer, activations(layer, first, step.tokens())).flatten(1).clone());
    return at::cat(outputs, 1);
  }

  at::Tensor feed(Session& session, int64_t tokens, Phase phase) const {
    Step step(session, tokens, phase);
    return step.finish(run(step));
  }

  /// In steps of `chunk`, unless that is 0.
  void prefill(Session& session, int64_t tokens, int64_t chunk = 0) const {
    const auto forward = [&](Step& step, const Pass& pass) {
      const at::Tensor rows = at::tensor(at::ArrayRef(pass.logit_rows.data(), pass.logit_rows.size()));
      const at::Tensor outputs = run(step);
      if (pass.logits != nullptr) *pass.logits = outputs.index_select(0, rows.to(device()));
    };
    const bool chunks_are_spans = session.press() && session.press()->needs_whole_context();
    session.announce_context(tokens, chunk);
    for (int64_t left = tokens; left > 0;) {
      const int64_t count = chunk > 0 ? std::min(chunk, left) : left;
      feed(session, count, Phase::context);
      left -= count;
      if (chunks_are_spans || left == 0)
        session.finish_context(random_tokens(chunks_are_spans ? count : tokens), forward);
    }
  }

  /// The outputs for a question and `generated` tokens.
  at::Tensor answer(Session& session, int64_t generated) const {
    std::vector<at::Tensor> outputs{feed(session, 5, Phase::question)};
    while (std::ssize(outputs) <= generated) outputs.push_back(feed(session, 1, Phase::generated));
    return at::cat(outputs);
  }

  std::shared_ptr<const ModelInfo> info;
};

}  // namespace kvpress::test
