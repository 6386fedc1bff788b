#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <kvpress/core/rope.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace kvpress {

/// The heads of one layer's attention.
struct HeadShape {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  int64_t group_size() const { return query_heads / kv_heads; }
  bool operator==(const HeadShape&) const = default;
};

/// One layer of attention.
struct LayerInfo {
  Rope rope;
  int64_t sliding_window = 0;  ///< 0 for full attention
  at::Device device = at::kCPU;
  /// For a model whose weights are packed: makes Activations::output_projection when a press needs it.
  std::function<std::shared_ptr<const at::Tensor>()> output_projection = nullptr;
  // Each of these is 0 for the model's. Read them through ModelInfo::shape_of() and scale_of().
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  double attention_scale = 0;

  /// The oldest position that the token at `position` attends to.
  int64_t first_visible(int64_t position) const {
    return sliding_window > 0 && position >= sliding_window ? position - sliding_window + 1 : 0;
  }
};

/// LongRoPE: a sequence of more than `after` tokens uses `rope` in every layer.
struct LongRope {
  Rope rope;
  int64_t after = 0;
};

/// What caches and presses know of a model. Its heads, their size and the scale are those of the layers that state
/// none.
struct ModelInfo {
  std::string name;  ///< The hub name or the folder. Presses derive the names of their published assets from it.
  std::vector<LayerInfo> layers;
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t hidden_size = 0;
  double attention_scale = 0;  ///< 0 for 1 / sqrt(head_dim)
  int64_t max_positions = int64_t{1} << 30;
  at::ScalarType dtype = at::kFloat;
  std::optional<LongRope> long_rope;
  /// Identifies the weights in saved caches. Without it, only the shape is compared.
  std::function<std::string()> fingerprint;

  HeadShape shape_of(int64_t layer) const {
    const LayerInfo& own = layers[layer];
    return {.query_heads = own.query_heads != 0 ? own.query_heads : query_heads,
            .kv_heads = own.kv_heads != 0 ? own.kv_heads : kv_heads,
            .head_dim = own.head_dim != 0 ? own.head_dim : head_dim};
  }

  /// What the layer multiplies each query · key by.
  double scale_of(int64_t layer) const {
    const double stated = layers[layer].attention_scale != 0 ? layers[layer].attention_scale : attention_scale;
    return stated != 0 ? stated : 1 / std::sqrt(static_cast<double>(shape_of(layer).head_dim));
  }

  /// Of one token's keys and values in all layers, in the model's type.
  int64_t token_bytes() const {
    int64_t channels = 0;
    for (int64_t layer = 0; layer < std::ssize(layers); ++layer)
      channels += shape_of(layer).kv_heads * shape_of(layer).head_dim;
    return 2 * channels * static_cast<int64_t>(c10::elementSize(dtype));
  }
};

}  // namespace kvpress
