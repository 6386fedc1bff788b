// A plugin with a sound press and a broken one.
#include <kvpress/press/plugin.hpp>

#include "../../examples/fading_attention.hpp"

namespace {

struct UnseededPress : kvpress::ScorerPress<UnseededPress> {
  static constexpr std::string_view name = "unseeded";
  at::Tensor score(const kvpress::LayerView& view) const override { return at::rand({view.heads(), view.entries()}); }
};

}  // namespace

KVPRESS_PLUGIN(registry) {
  registry.add<FadingAttentionPress>();
  registry.add<UnseededPress>();
}
