#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// TriAttention: before RoPE, a head's queries lie close to their mean. So a key's logit at future positions can be
/// foretold from that mean, and the key's length stands for what the mean leaves out. https://arxiv.org/abs/2604.04921
struct TriAttentionPress : ScorerPress<TriAttentionPress> {
  static constexpr std::string_view name = "triattention";
  static constexpr std::string_view summary = "keeps what each head's mean query will attend to later";
  std::string path;
  int64_t offset_max_length = 65536;

  static void options(auto& self, auto&& option) {
    option("path", self.path, "a file from `kvpress profile` on this model; required");
    option("offset_max_length", self.offset_max_length, "it looks 1, 2, 4 and so on tokens ahead, up to this",
           Range::at_least(1));
  }

  void validate() const override {
    if (path.empty())
      refuse(R"(it needs a file from `kvpress profile`, as in triattention(path="profile.safetensors"))");
    if (!std::filesystem::exists(path)) refuse(path + " does not exist");
  }

  void prepare(const ModelInfo& model) override {
    const HeadShape shape = common_shape(model);
    const Assets assets(path);
    assets.require_version("1");
    if (!assets.contains("query_means")) refuse(path + " has no query statistics; `kvpress profile` writes them");
    const auto by_layer = [&](const std::string& tensor) {
      const at::Tensor all = assets.get(tensor, {std::ssize(model.layers), shape.query_heads, shape.head_dim});
      return Assets::by_layer(all.unflatten(1, {shape.kv_heads, -1}), model);
    };
    means_ = by_layer("query_means");
    magnitudes_ = by_layer("query_magnitudes");
  }

  at::Tensor score(const LayerView& view) const override {
    const at::Tensor future = future_queries(view);
    const at::Tensor spread = spreads(view);
    const at::Tensor logits = view.in_blocks([&](const LayerView& block) {  // [heads, group, entries]
      const at::Tensor keys = block.keys();
      return at::bmm(future, keys.mT()) + at::bmm(spread, view.rope().pair_lengths(keys).mT());
    });
    return standardized(logits).amax(1);
  }

 private:
  /// [heads, group, dim]: the mean query after RoPE, averaged over the positions ahead.
  at::Tensor future_queries(const LayerView& view) const {
    std::vector<double> ahead;
    for (int64_t offset = 1; offset <= offset_max_length; offset *= 2)
      ahead.push_back(static_cast<double>(view.next_position() + offset));
    const at::Tensor means = view.own_heads(means_[view.layer_index()]).unsqueeze(2);
    return view.rope()
        .rotate(means.expand({-1, -1, std::ssize(ahead), -1}), upload(at::tensor(ahead, at::kDouble), means.device()))
        .mean(2);
  }

  /// [heads, group, dim]: how much longer queries are than their mean. A pair's two channels each have half.
  at::Tensor spreads(const LayerView& view) const {
    const Rope& rope = view.rope();
    const at::Tensor spread =
        view.own_heads(magnitudes_[view.layer_index()]) - rope.pair_lengths(view.own_heads(means_[view.layer_index()]));
    spread.slice(2, 0, 2 * rope.frequencies().size(0)).mul_(rope.attention_factor() / 2);
    return spread;
  }

  /// To a mean of 0 and a variance of 1 among the entries.
  static at::Tensor standardized(const at::Tensor& logits) {
    const double weight = 1 / static_cast<double>(std::max<int64_t>(1, logits.size(2)));
    const at::Tensor centred = logits - (logits * weight).sum(2, true);
    return centred / (centred.square() * weight).sum(2, true).sqrt().clamp_min(1e-6);
  }

  // For each layer, [kv heads, group, dim]
  std::vector<at::Tensor> means_;
  std::vector<at::Tensor> magnitudes_;
};

}  // namespace kvpress
