#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/press/score_terms.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Expected Attention: the attention that future queries will pay, if they are Gaussian like those so far.
/// https://arxiv.org/abs/2510.00636
struct ExpectedAttentionPress : ScorerPress<ExpectedAttentionPress> {
  static constexpr std::string_view name = "expected_attention";
  static constexpr std::string_view summary = "keeps what future queries are expected to attend to";
  int64_t n_future_positions = 512;
  int64_t n_sink = 4;
  bool use_covariance = true;
  bool use_vnorm = true;
  double epsilon = 0;

  static void options(auto& self, auto&& option) {
    option("n_future_positions", self.n_future_positions, "positions to average RoPE over", Range{1, 1 << 20});
    option("n_sink", self.n_sink, "leading tokens that always stay", Range::at_least(0));
    option("use_covariance", self.use_covariance, "use the queries' covariance, and not only their mean");
    option("use_vnorm", self.use_vnorm, "weigh by the value's norm");
    option("epsilon", self.epsilon, "added to the attention before that", Range{0, 1e6});
  }

  Needs needs() const override { return {.queries = Needs::all}; }
  Pins pins(const Extent& /*extent*/) const override { return {.sinks = n_sink}; }

  at::Tensor score(const LayerView& view) const override {
    const int64_t sinks = std::min(n_sink, view.entries());
    const LayerView rest = view.slice(sinks, view.entries(), 0);
    const auto statistics = query_statistics(view);
    // Turning the keys back is the same as turning the statistics forward.
    const at::Tensor turn_back = scoring::mean_future_rotation(view, n_future_positions).t() * view.scale();
    const auto logits_of = [&](const LayerView& block) {
      const auto& [mean, covariance] = statistics;
      const at::Tensor keys = at::matmul(block.keys(), turn_back).unsqueeze(1);  // [heads, 1, entries, dim]
      const at::Tensor logits = at::matmul(keys, mean.unsqueeze(-1)).squeeze(-1);
      return use_covariance ? logits + (at::matmul(keys, covariance) * keys).sum(-1) / 2 : logits;
    };
    at::Tensor scores = rest.in_blocks(logits_of).softmax(-1).mean(1);
    if (use_vnorm) scores = (scores + epsilon) * rest.value_norms();
    return at::constant_pad_nd(scores, {sinks, 0});
  }

 protected:
  /// The mean, [heads, group, dim], and the covariance, [heads, group, dim, dim], before RoPE.
  virtual std::pair<at::Tensor, at::Tensor> query_statistics(const LayerView& view) const {
    const at::Tensor queries = scoring::typical_queries(view, n_sink);
    const at::Tensor mean = queries.mean(2);
    if (!use_covariance) return {mean, {}};
    const at::Tensor centred = queries - mean.unsqueeze(2);
    return {mean, at::matmul(centred.transpose(2, 3), centred) / queries.size(2)};
  }
};

/// The same with statistics that were collected beforehand, so it needs no queries.
struct ExpectedAttentionStatsPress : Press<ExpectedAttentionStatsPress, ExpectedAttentionPress> {
  static constexpr std::string_view name = "expected_attention_stats";
  static constexpr std::string_view summary = "expected_attention with published query statistics";
  int64_t sample_seq_len = 1000;
  int64_t num_samples = 100;
  std::string dataset_name = "kmfoda/booksum";
  std::string stats_folder;

  static void options(auto& self, auto&& option) {
    ExpectedAttentionPress::options(self, option);
    option("sample_seq_len", self.sample_seq_len, "part of the published statistics' name", Range::at_least(1));
    option("num_samples", self.num_samples, "likewise", Range::at_least(1));
    option("dataset_name", self.dataset_name, "likewise");
    option("stats_folder", self.stats_folder, "a folder or hub name, in place of the published statistics");
  }

  void validate() const override { Assets::check_place(stats_folder); }

  void prepare(const ModelInfo& model) override {
    const HeadShape shape = common_shape(model);
    std::string published = "exp_att_stats_" + model.name + "_" + dataset_name;
    for (const int64_t number : {num_samples, sample_seq_len, n_sink}) published += "_" + std::to_string(number);
    std::ranges::replace(published, '/', '_');
    const Assets assets(stats_folder.empty() ? "alessiodevoto/" + published : stats_folder);
    const int64_t layers = std::ssize(model.layers);
    const auto by_group = [&](const at::Tensor& all) { return all.unflatten(1, {shape.kv_heads, -1}); };
    mean_ = Assets::by_layer(by_group(assets.get("query_mean", {layers, shape.query_heads, shape.head_dim})), model);
    covariance_ = Assets::by_layer(
        by_group(assets.get("query_cov", {layers, shape.query_heads, shape.head_dim, shape.head_dim})), model);
  }

  Needs needs() const override { return {}; }

 protected:
  std::pair<at::Tensor, at::Tensor> query_statistics(const LayerView& view) const override {
    return {view.own_heads(mean_[view.layer_index()]), view.own_heads(covariance_[view.layer_index()])};
  }

 private:
  std::vector<at::Tensor> mean_;
  std::vector<at::Tensor> covariance_;
};

}  // namespace kvpress
