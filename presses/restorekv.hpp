#pragma once

#include <kvpress/press/assets.hpp>
#include <kvpress/presses/kvzip.hpp>

namespace kvpress {

/// RestoreKV: before KVzip evicts, a few learned tokens read the whole context through a LoRA adapter. They stay in the
/// cache, within the budget, and take the positions after the context. https://arxiv.org/abs/2608.01247
struct RestoreKVPress : Press<RestoreKVPress, KVzipPress> {
  static constexpr std::string_view name = "restorekv";
  static constexpr std::string_view summary = "kvzip, with learned tokens that sum up what is evicted";
  std::string path;

  static void options(auto& self, auto&& option) {
    KVzipPress::options(self, option);
    option("path", self.path, "a folder or hub name; by default higokri/RestoreKV-{model}[_plus]");
  }

  void validate() const override { Assets::check_place(path); }

  void prepare(const ModelInfo& model) override {
    const std::string place =
        !path.empty() ? path
                      : "higokri/RestoreKV-" + Assets::short_name(model) + (kvzip_plus_normalization ? "_plus" : "");
    embeddings_ = Assets(place, "restore_embeddings.safetensors").get("restore_embeddings", {-1, model.hidden_size});
    adapter_ = Assets(place, "adapter_model.safetensors").adapter(model);
  }

  void compress_context(Runner& runner, Budget wanted) const override {
    const int64_t added = embeddings_.size(0);
    const int64_t kept = runner.layers().front().kept(wanted, 0);
    std::vector<at::Tensor> scores = repetition_scores(runner);
    runner.extend({.embeddings = embeddings_, .adapter = &adapter_});
    for (at::Tensor& own : scores)
      own = at::constant_pad_nd(own.view({-1, std::ssize(runner.tokens())}), {0, added}).flatten();
    runner.keep_best(scores, {n_sink, added}, kept, layerwise, name);
  }

 private:
  at::Tensor embeddings_;
  Adapter adapter_;
};

}  // namespace kvpress
