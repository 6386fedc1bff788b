#include "session/settings.hpp"

#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"

namespace kvpress::detail {

SessionSettings::SessionSettings(std::shared_ptr<const ModelInfo> info, const AnyPress& unbound,
                                 const SessionOptions& chosen)
    : model(std::move(info)) {
  if (!model || model->layers.empty()) fail("a ModelInfo needs layers");
  for (int64_t layer = 0; layer < std::ssize(model->layers); ++layer) {
    const auto [query_heads, kv_heads, head_dim] = model->shape_of(layer);
    if (head_dim < 1 || kv_heads < 1 || query_heads < 1 || query_heads % kv_heads != 0) {
      fail(
          "a ModelInfo needs a head_dim, and query_heads that are a multiple of its kv_heads, but layer {} has {}, {} "
          "and {}",
          layer, head_dim, query_heads, kv_heads);
    }
    if (!std::isfinite(model->scale_of(layer))) fail("the attention_scale of layer {} is not finite", layer);
  }
  has_full_layers = std::ranges::count(model->layers, 0, &LayerInfo::sliding_window) > 0;
  set_options(chosen);
  set_press(unbound);
}

void SessionSettings::set_press(const AnyPress& unbound) {
  press = unbound.bound_to(model);
  traits = traits_of(press);
}

void SessionSettings::set_options(const SessionOptions& chosen) {
  options = chosen;
  if (options.protected_tokens < 0) fail("cannot protect {} tokens", options.protected_tokens);
  if (options.cache_limit < 0) fail("a cache limit cannot be {} bytes", options.cache_limit);
  if (options.value_type && !(is_quantized() && RowFormat{*options.value_type}.quantized())) {
    fail("value_type needs keys and values that are both quantized, but they would be {} and {}",
         name_of(cache_type().keys), name_of(cache_type().values));
  }
}

CacheType SessionSettings::cache_type() const {
  const RowType keys = options.cache_type.value_or(ops::row_type(model->dtype));
  return {keys, options.value_type.value_or(keys)};
}

RowType SessionSettings::exact_type() const { return is_quantized() ? ops::row_type(model->dtype) : cache_type().keys; }

}  // namespace kvpress::detail
