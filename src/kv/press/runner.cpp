#include <kvpress/press/runner.hpp>

#include "core/fail.hpp"
#include "press/selection.hpp"

namespace kvpress {
namespace {

void keep_best_of(std::span<Layer> layers, std::span<const at::Tensor> scores, Pins pins, int64_t kept,
                  std::string_view source) {
  std::vector<int64_t> lengths;
  std::vector<ops::Quota> quotas;
  std::vector<at::Tensor> all_scores;
  std::vector<at::Tensor> positions;
  int64_t shared = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (scores[i].isnan().any().item<bool>()) throw InputError(detail::nan_message(layers[i], source));
    Selection own{upload(scores[i], layers[i].device()),
                  scoring::quotas(layers[i], pins, [&](int64_t) { return kept; })};
    own = detail::within_window(layers[i], std::move(own));
    all_scores.push_back(own.scores.cpu());
    positions.push_back(layers[i].positions().to(at::kCPU, at::kInt));
    for (int64_t head = 0; head < layers[i].heads(); ++head) {
      lengths.push_back(layers[i].length(head));
      quotas.push_back({.first = own.quotas[head].first, .last = own.quotas[head].last});
      shared += own.quotas[head].best;
    }
  }
  const at::Tensor keep =
      ops::select({at::cat(all_scores), detail::packed_segments(lengths), quotas, shared, at::cat(positions)}).keep;
  int64_t start = 0;
  for (size_t i = 0; i < layers.size(); start += scores[i++].size(0)) {
    layers[i].keep(upload(keep.narrow(0, start, scores[i].size(0)), layers[i].device()));
  }
}

}  // namespace

void Runner::keep_best(std::span<const at::Tensor> scores, Pins pins, int64_t kept, bool layerwise,
                       std::string_view source) {
  const std::span<Layer> all = layers();
  if (scores.size() != all.size())
    detail::fail("{} gave scores for {} of {} layers", source, scores.size(), all.size());
  scoring::check_pins(all.front(), source, pins, kept);
  const size_t together = layerwise ? 1 : all.size();
  for (size_t i = 0; i < all.size(); i += together) {
    keep_best_of(all.subspan(i, together), scores.subspan(i, together), pins, kept, source);
  }
}

}  // namespace kvpress
