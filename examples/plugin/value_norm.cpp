#include <kvpress/press/plugin.hpp>
#include <kvpress/press/scorer_press.hpp>

struct ValueNormPress : kvpress::ScorerPress<ValueNormPress> {
  static constexpr std::string_view name = "value_norm";
  static constexpr std::string_view summary = "keeps the values with the highest norm";

  kvpress::Needs needs() const override { return {.entrywise = true}; }

  at::Tensor score(const kvpress::LayerView& view) const override { return view.values().norm(2, -1); }
};

KVPRESS_PLUGIN(registry) { registry.add<ValueNormPress>(); }
