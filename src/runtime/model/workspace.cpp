#include "model/workspace.hpp"

#include <ATen/ATen.h>

namespace kvpress::detail {

Workspace Workspace::for_rows(const ModelConfig& config, int64_t rows) {
  const ModelInfo& info = config.info;
  const int64_t layers = std::ssize(info.layers);
  const at::TensorOptions options = at::TensorOptions(info.layers[0].device).dtype(info.dtype);
  const auto buffer = [&](int64_t width) { return at::empty({rows, width}, options); };
  const int64_t all_heads = (info.query_heads + 2 * info.kv_heads) * info.head_dim;
  const int64_t joined_width = config.head_norms == HeadNorms::all_together ? info.query_heads * info.head_dim : 0;
  return {.tokens = at::empty({rows}, options.dtype(at::kLong)),
          .query_scales = config.query_growth ? at::empty({rows, 1, 1}, options.dtype(at::kFloat)) : at::Tensor(),
          .hidden = buffer(info.hidden_size),
          .attention_inputs = at::empty({layers, rows, info.hidden_size}, options),
          .projections = at::empty({layers, rows, all_heads}, options),
          .joined_heads = at::empty({2, rows, joined_width}, options),
          .normed = buffer(info.hidden_size),
          .block_output = buffer(info.hidden_size),
          .gate_and_up = buffer(2 * config.intermediate_size),
          .gated = buffer(config.intermediate_size),
          .head_output = buffer(config.vocab_size),
          .logits = at::empty({rows, config.vocab_size}, options.dtype(at::kFloat))};
}

Workspace Workspace::first_rows(int64_t count) const {
  Workspace views = *this;
  views.tokens = tokens.narrow(0, 0, count);
  if (query_scales.defined()) views.query_scales = query_scales.narrow(0, 0, count);
  for (at::Tensor* const buffer :
       {&views.hidden, &views.attention_inputs, &views.projections, &views.joined_heads, &views.normed,
        &views.block_output, &views.gate_and_up, &views.gated, &views.head_output, &views.logits})
    *buffer = buffer->narrow(-2, 0, count);
  return views;
}

}  // namespace kvpress::detail
