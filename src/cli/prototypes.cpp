#include "cli/prototypes.hpp"

#include <kvpress/core/safetensors.hpp>
#include <random>

#include "core/fail.hpp"
#include "core/no_autograd.hpp"
#include "prompt/prompt_encoder.hpp"

namespace kvpress {
namespace {

const std::map<std::string, std::string> profile_format{{"format", "kvpress-prototypes"}, {"version", "1"}};

/// Evicts nothing, and adds what each query head does to these sums.
struct Profiler : Press<Profiler> {
  static constexpr std::string_view name = "profiler";
  at::Tensor by_distance;  ///< Attention: [layers, query heads, length]
  at::Tensor queries;      ///< Float64 [layers, query heads, dim]
  at::Tensor magnitudes;   ///< Likewise

  using BasePress::common_shape;
  Needs needs() const override { return {.queries = Needs::all}; }

  void after_attention(Layer& layer) const override {
    const LayerView view = layer.views().front();
    view.for_attention_tiles([&](int64_t first, const at::Tensor& weights) {
      const at::Tensor distances =
          view.query_positions().narrow(0, first, weights.size(2)).unsqueeze(1) - view.positions()[0];
      // Later keys have no weight, so it does not matter where they are counted.
      by_distance[layer.index()].index_add_(1, distances.clamp_min(0).flatten().cpu(),
                                            weights.flatten(0, 1).flatten(1).cpu());
    });
    const at::Tensor own = view.queries_before_rope().flatten(0, 1);
    queries[layer.index()] += own.sum(1).cpu();
    magnitudes[layer.index()] += view.rope().pair_lengths(own).sum(1).cpu();
  }
};

/// `points` is [heads, passages, length]; each head is clustered on its own.
at::Tensor k_means(const at::Tensor& points, int64_t clusters) {
  const auto pick = [](const at::Tensor& rows, const at::Tensor& indices) {
    return rows.take_along_dim(indices.unsqueeze(2), 1);
  };
  at::Tensor centroids = points.narrow(1, 0, 1);
  while (centroids.size(1) < clusters) {  // Each next seed is the point farthest from those so far.
    centroids = at::cat({centroids, pick(points, at::cdist(points, centroids).amin(2).argmax(1, true))}, 1);
  }
  at::Tensor members;  // [heads, clusters, passages]
  for (int round = 0; round < 100; ++round) {
    const at::Tensor nearest =
        at::one_hot(at::cdist(points, centroids).argmin(2), clusters).transpose(1, 2).to(at::kFloat);
    if (members.defined() && nearest.equal(members)) break;
    members = nearest;
    const at::Tensor sizes = members.sum(2, true);
    centroids = at::where(sizes > 0, at::bmm(members, points) / sizes, centroids);
  }
  return pick(centroids, members.sum(2).argsort(/*stable=*/true, 1, /*descending=*/true));
}

}  // namespace

Profile build_profile(const Pipeline& pipeline, std::span<const std::string> texts, const ProfileOptions& options) {
  const auto& model = pipeline.model().info();
  if (options.length < 2 || options.length > model->max_positions || options.max_passages < 1 || options.clusters < 1 ||
      options.clusters > 1024) {
    detail::fail("a profile needs a length from 2 to {}, at least 1 passage, and 1 to 1024 clusters",
                 model->max_positions);
  }
  std::vector<std::vector<TokenId>> passages;
  const detail::PromptEncoder encoder(pipeline, /*uses_template=*/false);
  for (const std::string& text : texts) {
    const std::vector<TokenId> tokens = encoder.encode(encoder.protect(text));
    // A text's short remainder would form a cluster of its own.
    for (int64_t first = 0; std::ssize(tokens) - first >= (first == 0 ? 2 : options.length); first += options.length) {
      passages.emplace_back(tokens.begin() + first,
                            tokens.begin() + std::min(first + options.length, std::ssize(tokens)));
    }
  }
  if (passages.empty()) detail::fail("the corpus has no text to profile");

  const detail::NoAutograd no_autograd;
  std::mt19937_64 random(options.seed);
  const int64_t count = std::min(options.max_passages, std::ssize(passages));
  Profiler profiler;
  const HeadShape shape = profiler.common_shape(*model);  // A file has one for all layers.
  const at::Tensor profiles = at::zeros({count, std::ssize(model->layers), shape.query_heads, options.length});
  profiler.queries = at::zeros({std::ssize(model->layers), shape.query_heads, shape.head_dim}, at::kDouble);
  profiler.magnitudes = at::zeros_like(profiler.queries);
  int64_t tokens = 0;
  for (int64_t i = 0; i < count; ++i) {
    std::swap(passages[i], passages[i + random() % (passages.size() - i)]);
    profiler.by_distance = profiles[i];
    Session session(model, profiler);
    pipeline.model().prefill(session, passages[i]);
    profiler.by_distance /= std::ssize(passages[i]);
    tokens += std::ssize(passages[i]);
    if (options.progress) options.progress(static_cast<double>(i + 1) / static_cast<double>(count));
  }
  if (!profiles.isfinite().all().item<bool>())
    detail::fail("the model's attention is not finite; a weight may be damaged");
  const at::Tensor centroids = k_means(profiles.flatten(1, 2).transpose(0, 1), options.clusters);
  return {.centroids = centroids.unflatten(0, {-1, shape.query_heads}),
          .query_means = (profiler.queries / tokens).to(at::kFloat),
          .query_magnitudes = (profiler.magnitudes / tokens).to(at::kFloat)};
}

void save_profile(const std::filesystem::path& file, const Profile& profile) {
  write_safetensors(file, {{{"centroids", profile.centroids},
                            {"query_means", profile.query_means},
                            {"query_magnitudes", profile.query_magnitudes}},
                           profile_format});
}

}  // namespace kvpress
