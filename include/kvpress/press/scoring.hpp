#pragma once

#include <kvpress/press/layer.hpp>

/// For presses that wrap a scorer or share out a budget. None of these changes which entries a layer holds.
namespace kvpress::scoring {

/// Packs what `compute` gives for each of the layer's views: [heads, entries].
at::Tensor pack(const Layer& layer, const std::function<at::Tensor(const LayerView&)>& compute,
                std::optional<Budget> budget = {});
/// The heads' parts of a packed tensor.
std::vector<at::Tensor> unpack(const Layer& layer, const at::Tensor& packed);
/// Replaces each packed value with the mean over the heads that hold its token.
at::Tensor mean_by_position(const Layer& layer, const at::Tensor& packed);

/// Packed.
at::Tensor score(const Layer& layer, const Scorer& scorer, std::optional<Budget> budget = {});
Pins pins(const Layer& layer, const Scorer& scorer, int64_t head, int64_t kept);
/// `kept` entries: pins first, the best scores for the rest.
ops::Quota quota(const Layer& layer, int64_t head, Pins pins, int64_t kept);
/// The same for every head, with what `kept` gives for it.
std::vector<ops::Quota> quotas(const Layer& layer, Pins pins, const std::function<int64_t(int64_t head)>& kept);
std::vector<ops::Quota> quotas(const Layer& layer, Pins pins, Budget budget);
/// Packed, bool: what Layer::keep() would keep.
at::Tensor mask(const Layer& layer, const Selection& selection);
/// A selection of exactly the entries that a packed `mask` marks, of which each head has its budget.
Selection selection_of(const Layer& layer, const at::Tensor& mask, Budget wanted, std::string_view source);
/// [heads, entries], bool: the view's budget, shared among chunks by their length. `choose` gives such a mask for one
/// chunk's view and its first entry.
at::Tensor choose_by_chunk(const Layer& layer, const LayerView& view, int64_t chunk_length,
                           const std::function<at::Tensor(const LayerView& chunk, int64_t first)>& choose);
/// Warns if `pins` fill a budget of `kept` entries, so that the scores of `source` choose nothing.
void check_pins(const Layer& layer, std::string_view source, Pins pins, int64_t kept);
void check_pins(const Layer& layer, const Scorer& scorer, Pins pins, int64_t kept);

// For several presses in turn.

/// What a ratio is taken of: the tokens that the layer stands for, unless rebase() changed it.
int64_t basis(const Layer& layer, int64_t head);
/// Makes later ratios apply to what a press with the budget `applied` has left.
void rebase(Layer& layer, std::optional<Budget> applied);

// For presses that act while decoding.

/// [heads, tokens]: the scores of this step's tokens, infinite where they are pinned. A token that is
/// already evicted has some score that is not NaN.
at::Tensor score_entering(const Layer& layer, const Scorer& scorer);
/// Scores this step's entries with an entrywise scorer and stores the result. Call it on every step or on none.
void store_scores(Layer& layer, const Scorer& scorer);
/// [heads], float32: how many of a head's entries are pinned or score higher than its newest.
at::Tensor rank_of_newest(const Layer& layer, const Scorer& scorer);
/// Packed: the attention that the newest token pays each entry, as the mean over its group. Without a protected span,
/// all heads take one op, whatever their lengths.
at::Tensor attention_from_newest(const Layer& layer);
/// The layer with the queries and hidden states of earlier steps put before this step's. Either may be undefined.
Layer with_earlier(const Layer& layer, const at::Tensor& queries, const at::Tensor& hidden_states);

}  // namespace kvpress::scoring

namespace kvpress::detail {

/// Calls Scorer::update() on each view and stores the results, unless an equal scorer has done so in this step.
void update_tally(Layer& layer, const Scorer& scorer);

}  // namespace kvpress::detail
