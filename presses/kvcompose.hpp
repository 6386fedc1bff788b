#pragma once

#include <kvpress/press/runner.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// KVCompose: the model reads the context a second time, and the attention it pays decides both what each head keeps
/// and how the layers share the budget. https://arxiv.org/abs/2509.05165
struct KVComposePress : Press<KVComposePress, WholeContextPress> {
  static constexpr std::string_view name = "kvcompose";
  static constexpr std::string_view summary = "shares the budget among layers by the attention of a second reading";
  bool structured = true;
  std::string agg_task = "max";
  std::string agg_group = "mean";
  std::string agg_head = "mean";
  bool add_v_norm = false;
  bool add_mean_across_heads = true;
  int64_t keep_token_lower_bound = 0;

  static void options(auto& self, auto&& option) {
    option("structured", self.structured, "keep a layer's heads at one length");
    option("agg_task", self.agg_task, R"("max" or "mean" over the second reading's queries)");
    option("agg_group", self.agg_group, "likewise over a group of query heads");
    option("agg_head", self.agg_head, "likewise over a layer's heads");
    option("add_v_norm", self.add_v_norm, "weigh by the value's norm");
    option("add_mean_across_heads", self.add_mean_across_heads, "add the layer's mean score to each head's");
    option("keep_token_lower_bound", self.keep_token_lower_bound, "entries that each head is sure of",
           Range::at_least(0));
  }

  void validate() const override {
    require_one_of("agg_task", agg_task, {"max", "mean"});
    require_one_of("agg_group", agg_group, {"max", "mean"});
    require_one_of("agg_head", agg_head, {"max", "mean"});
  }

  Needs needs() const override { return {.queries = Needs::all}; }

  void compress_context(Runner& runner, Budget wanted) const override {
    const int64_t length = std::ssize(runner.tokens());
    std::vector<at::Tensor> scores;
    runner.probe(runner.tokens(),
                 [&](const Layer& layer) { scores.push_back(score(layer.views().front(), length).cpu()); });

    const Layer& first = runner.layers().front();
    const at::Tensor counts = share_out(at::stack(scores).slice(2, first.protected_entries()), first.kept(wanted, 0));
    for (int64_t i = 0; i < std::ssize(scores); ++i) {
      Layer& layer = runner.layers()[i];
      const auto kept = [&](int64_t head) { return counts[i][structured ? 0 : head].item<int64_t>(); };
      layer.keep({.scores = upload(scores[i].flatten(), layer.device()),
                  .quotas = scoring::quotas(layer, {}, kept),
                  .source = name});
    }
  }

 private:
  static at::Tensor aggregate(const at::Tensor& values, int64_t dim, const std::string& how) {
    return how == "max" ? values.amax(dim) : values.mean(dim);
  }

  /// [heads, length]
  at::Tensor score(const LayerView& view, int64_t length) const {
    const at::Tensor attention =
        agg_task == "mean" ? view.received_attention() / view.query_count() : view.peak_attention();
    at::Tensor scores = aggregate(attention.narrow(2, 0, length), 1, agg_group);
    if (add_v_norm) scores = scores * view.value_norms().narrow(1, 0, length);
    return add_mean_across_heads ? scores + scores.mean(0) : scores;
  }

  /// How many of `scores` ([layers, heads, entries]) each head keeps: [layers, heads], or [layers, 1] if structured.
  at::Tensor share_out(const at::Tensor& scores, int64_t kept) const {
    at::Tensor ranked = std::get<0>(scores.sort(2, /*descending=*/true));
    if (structured) {
      ranked = aggregate(ranked, 1, agg_head).unsqueeze(1);
      ranked[0].copy_(ranked.amax(0));  // So the first layer is the longest, as published.
    }
    const int64_t rows = ranked.size(0) * ranked.size(1);
    const int64_t assured = std::min(std::max<int64_t>(keep_token_lower_bound, structured ? 1 : 0), kept);
    const at::Tensor rest = ranked.slice(2, assured);
    const at::Tensor best =
        rest.flatten().argsort(/*stable=*/true, 0, /*descending=*/true).narrow(0, 0, rows * (kept - assured));
    return best.div(std::max<int64_t>(1, rest.size(2)), "floor").bincount({}, rows).view({ranked.size(0), -1}) +
           assured;
  }
};

}  // namespace kvpress
