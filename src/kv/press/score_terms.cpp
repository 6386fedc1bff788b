#include <ATen/ATen.h>

#include <kvpress/press/score_terms.hpp>

namespace kvpress::scoring {

at::Tensor mean_future_rotation(const LayerView& view, int64_t count) {
  const auto [cos, sin] =
      view.rope().angles(at::arange(view.next_position(), view.next_position() + count, view.options()));
  const int64_t pairs = cos.size(1);
  at::Tensor rotation = at::eye(view.shape().head_dim, view.options());
  const at::Tensor turning = rotation.slice(0, 0, 2 * pairs).slice(1, 0, 2 * pairs);
  turning.diagonal().copy_(cos.mean(0).repeat({2}));
  turning.diagonal(pairs).copy_(sin.mean(0));
  turning.diagonal(-pairs).copy_(-sin.mean(0));
  return rotation;
}

at::Tensor typical_queries(const LayerView& view, int64_t sinks) {
  const at::Tensor queries = view.queries_before_rope();
  const int64_t count = queries.size(2);
  return queries.slice(2, std::clamp<int64_t>(sinks - (view.next_position() - count), 0, count - 1));
}

at::Tensor projected_norms(const LayerView& view, int order) {
  const at::Tensor projection = view.output_projection();
  const at::Tensor values = view.values().unsqueeze(1);
  // Made beforehand: small results that were kept between the large products would stop the heap from reusing those.
  at::Tensor norms = at::empty({view.heads(), view.shape().group_size(), view.entries()}, view.options());
  constexpr int64_t tile = 256;
  for (int64_t first = 0; first < view.entries(); first += tile) {
    norms.slice(2, first, first + tile)
        .copy_(at::matmul(values.slice(2, first, first + tile), projection).norm(order, -1));
  }
  return norms;
}

at::Tensor standardized(const at::Tensor& scores) {
  return scores.numel() < 2 ? 0 * scores : (scores - scores.mean()) / scores.std().clamp_min(1e-6);
}

}  // namespace kvpress::scoring
