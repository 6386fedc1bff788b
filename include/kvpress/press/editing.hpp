#pragma once

#include <kvpress/press/layer.hpp>

/// The changes that a press can make besides Layer::keep().
namespace kvpress::editing {

/// Evicts, in place, the entries whose `scores` ([heads, count]) are below `threshold`. The first score is that of the
/// entry `tail` rows before the end.
void evict_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t tail, std::string_view source);
/// Likewise, but the scores are those of tokens, from position `first` on, which heads may have lost.
void evict_tokens_below(Layer& layer, const at::Tensor& scores, double threshold, int64_t first,
                        std::string_view source);
/// `values` is [entries, dim].
void set_values(Layer& layer, int64_t head, const at::Tensor& values);
/// Likewise, for the entries at `places` in a packed tensor: int64, on the CPU, each once.
void set_value_rows(Layer& layer, const at::Tensor& places, const at::Tensor& values);
/// From now on, attention adds `bias` (packed, finite) to these entries' logits: log(2) makes one count twice. The
/// attention weights that a LayerView gives leave it out.
void set_logit_bias(Layer& layer, const at::Tensor& bias);
/// Zeroes the key channels that `channels` ([dim], bool) marks.
void mask_key_channels(Layer& layer, int64_t head, const at::Tensor& channels);
/// Re-rotates each head's keys as if its entries were the most recent tokens, without gaps. That moves the keys of
/// earlier and protected spans too, so the sequence gets its own copy of them.
void renumber(Layer& layer);
/// Not even a quantized cache will round the entries that the layer has now.
void keep_exact(Layer& layer);

}  // namespace kvpress::editing
