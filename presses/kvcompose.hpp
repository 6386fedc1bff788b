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

    const std::vector<at::Tensor> counts = share_out(scores, runner.layers().front().kept(wanted, 0));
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

  /// For each layer, how many of its `scores` ([heads, entries]) a head keeps: [heads], or [1] if structured.
  std::vector<at::Tensor> share_out(std::span<const at::Tensor> scores, int64_t kept) const {
    std::vector<at::Tensor> by_layer;
    std::vector<int64_t> rows_of_layer;
    std::vector<int64_t> heads_of_row;
    for (const at::Tensor& own : scores) {
      const at::Tensor sorted = std::get<0>(own.sort(1, /*descending=*/true));
      by_layer.push_back(structured ? aggregate(sorted, 0, agg_head).unsqueeze(0) : sorted);
      rows_of_layer.push_back(by_layer.back().size(0));
      heads_of_row.insert(heads_of_row.end(), rows_of_layer.back(), structured ? own.size(0) : 1);
    }
    const at::Tensor ranked = at::cat(by_layer);
    if (structured) ranked[0].copy_(ranked.amax(0));  // So the first layer is the longest, as published.
    const int64_t assured = std::min(std::max<int64_t>(keep_token_lower_bound, structured ? 1 : 0), kept);
    const at::Tensor rest = ranked.slice(1, assured);
    const at::Tensor rows = rest.flatten()
                                .argsort(/*stable=*/true, 0, /*descending=*/true)
                                .div(std::max<int64_t>(1, rest.size(1)), "floor");
    const at::Tensor heads = at::tensor(heads_of_row);
    const at::Tensor fits = heads.index_select(0, rows).cumsum(0) <= heads.sum() * (kept - assured);
    return (rows.masked_select(fits).bincount({}, ranked.size(0)) + assured).split_with_sizes(rows_of_layer);
  }
};

}  // namespace kvpress
