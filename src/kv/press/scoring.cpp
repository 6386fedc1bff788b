#include "press/selection.hpp"

namespace kvpress {
namespace {

using detail::LayerAccess;

/// If `now` covers only the last of the step's `tokens`, nothing earlier adjoins it.
at::Tensor after_earlier(const at::Tensor& earlier, const at::Tensor& now, int64_t tokens) {
  const bool adjoins = earlier.defined() && now.defined() && now.size(0) >= tokens;
  return adjoins ? at::cat({earlier.to(now.options()), now}) : now;
}

/// Packed, and infinite where an entry is pinned.
at::Tensor scores_with_pins(const Layer& layer, const Scorer& scorer) {
  at::Tensor scores = scoring::score(layer, scorer).clone();
  const std::vector<at::Tensor> heads = scoring::unpack(layer, scores);
  for (int64_t head = 0; head < layer.heads(); ++head) {
    const int64_t length = layer.length(head);
    const ops::Quota pinned = scoring::quota(layer, head, scoring::pins(layer, scorer, head, length), length);
    heads[head].slice(0, 0, pinned.first).fill_(INFINITY);
    heads[head].slice(0, length - pinned.last).fill_(INFINITY);
  }
  return scores;
}

/// [heads, tokens]: the values of this step's tokens, and infinity for those that a head has lost.
at::Tensor by_step_token(const Layer& layer, const at::Tensor& packed) {
  const int64_t tokens = layer.tokens();
  std::vector<at::Tensor> heads = scoring::unpack(layer, packed);
  if (tokens <= LayerAccess::exact_tail(layer).coverage().unbroken_tail) {
    for (at::Tensor& head : heads) head = head.slice(0, -tokens);
    return at::stack(heads);
  }
  // Slot 0 takes the entries of earlier steps.
  const std::vector<at::Tensor> slots =
      scoring::unpack(layer, (layer.positions() - (layer.next_position() - tokens - 1)).clamp_min(0));
  const at::Tensor table = at::full({layer.heads(), tokens + 1}, INFINITY, packed.options());
  for (int64_t head = 0; head < layer.heads(); ++head) table[head].scatter_(0, slots[head], heads[head]);
  return table.slice(1, 1);
}

/// How many leading entries are out of the sliding window in all of the view's heads.
int64_t expired_entries(const Layer& layer, const LayerView& view) {
  if (layer.first_visible() == 0) return 0;
  return (view.positions() < layer.first_visible()).sum(1).min().item<int64_t>();
}

}  // namespace

namespace scoring {

at::Tensor pack(const Layer& layer, const std::function<at::Tensor(const LayerView&)>& compute,
                std::optional<Budget> budget) {
  std::vector<at::Tensor> parts;
  for (const LayerView& view : layer.views(budget)) parts.push_back(compute(view).reshape({-1}));
  return parts.size() == 1 ? parts[0].contiguous() : at::cat(parts);
}

std::vector<at::Tensor> unpack(const Layer& layer, const at::Tensor& packed) {
  return packed.split_with_sizes(LayerAccess::lengths(layer));
}

at::Tensor mean_by_position(const Layer& layer, const at::Tensor& packed) {
  return detail::mean_by_position(packed, layer.positions(), layer.next_position());
}

at::Tensor score(const Layer& layer, const Scorer& scorer, std::optional<Budget> budget) {
  const at::Tensor scores = pack(layer, [&](const LayerView& view) { return view.score(scorer); }, budget);
  return scorer.needs().same_for_all_heads && layer.views().size() > 1 ? mean_by_position(layer, scores) : scores;
}

Pins pins(const Layer& layer, const Scorer& scorer, int64_t head, int64_t kept) {
  return LayerAccess::view(layer, head, 1, kept).pins(scorer);
}

ops::Quota quota(const Layer& layer, int64_t head, Pins pins, int64_t kept) {
  return detail::make_quota(layer.length(head), pins, kept);
}

std::vector<ops::Quota> quotas(const Layer& layer, Pins pins, const std::function<int64_t(int64_t)>& kept) {
  std::vector<ops::Quota> each(layer.heads());
  for (int64_t head = 0; head < layer.heads(); ++head) each[head] = quota(layer, head, pins, kept(head));
  return each;
}

std::vector<ops::Quota> quotas(const Layer& layer, Pins pins, Budget budget) {
  return quotas(layer, pins, [&](int64_t head) { return layer.kept(budget, head); });
}

at::Tensor mask(const Layer& layer, const Selection& selection) {
  const Selection visible = detail::within_window(layer, selection);
  const ops::Selected selected = ops::select(detail::top_of(layer, visible));
  if (selected.nan_found.item<int64_t>() != 0) throw InputError(detail::nan_message(layer, selection.source));
  return selected.keep;
}

at::Tensor choose_by_chunk(const Layer& layer, const LayerView& view, int64_t chunk_length,
                           const std::function<at::Tensor(const LayerView&, int64_t)>& choose) {
  const int64_t first = expired_entries(layer, view);
  const int64_t entries = view.entries() - first;
  const int64_t kept = std::min(entries, view.kept());
  std::vector<at::Tensor> masks{at::zeros({view.heads(), first}, view.options().dtype(at::kBool))};
  for (int64_t begin = 0; begin < entries; begin += chunk_length) {
    const int64_t end = std::min(entries, begin + chunk_length);
    // Rounding the running total meets the budget exactly, and rounding it up gives the sinks' chunk its share first.
    const auto up_to = [&](int64_t count) { return (kept * count + entries - 1) / entries; };
    masks.push_back(choose(view.slice(first + begin, first + end, up_to(end) - up_to(begin)), first + begin));
  }
  return at::cat(masks, 1);
}

Selection selection_of(const Layer& layer, const at::Tensor& mask, Budget wanted, std::string_view source) {
  return {.scores = mask.to(at::kFloat), .quotas = quotas(layer, {}, wanted), .source = source};
}

int64_t basis(const Layer& layer, int64_t head) {
  if (const std::vector<int64_t>& rebased = LayerAccess::basis(layer); !rebased.empty()) return rebased[head];
  return LayerAccess::exact_tail(layer).coverage().tokens;
}

void rebase(Layer& layer, std::optional<Budget> applied) {
  // If earlier steps evicted, the lengths say nothing about this press's share of the tokens seen.
  const bool is_whole_span = layer.tokens() == LayerAccess::exact_tail(layer).coverage().tokens || layer.tokens() == 0;
  std::vector<int64_t> next(layer.heads());
  for (int64_t head = 0; head < layer.heads(); ++head) {
    if (is_whole_span) {
      next[head] = layer.length(head);
    } else {
      next[head] = applied ? layer.kept(*applied, head) : basis(layer, head);
    }
  }
  LayerAccess::basis(layer) = std::move(next);
}

at::Tensor score_entering(const Layer& layer, const Scorer& scorer) {
  const int64_t next = layer.next_position();
  const Pins pinned = scorer.pins({next, layer.tokens(), next});
  if (!scorer.needs().entrywise || pinned.recent > 0) return by_step_token(layer, scores_with_pins(layer, scorer));
  at::Tensor scores = LayerAccess::entering(layer).score(scorer);
  const int64_t leading = pinned.sinks - (next - layer.tokens());
  if (leading <= 0) return scores;
  scores = scores.clone();
  scores.slice(1, 0, leading).fill_(INFINITY);
  return scores;
}

void store_scores(Layer& layer, const Scorer& scorer) {
  const bool has_step = layer.tokens() <= LayerAccess::exact_tail(layer).coverage().unbroken_tail;
  detail::CachePart& tail = has_step ? LayerAccess::exact_tail(layer) : LayerAccess::tail(layer);
  tail.write_tail(tail.column(LayerAccess::spec(scorer)), LayerAccess::entering(layer).score(scorer));
}

at::Tensor rank_of_newest(const Layer& layer, const Scorer& scorer) {
  detail::LayerCache& cache = *LayerAccess::parts(layer).cache;
  const detail::CachePart& tail = cache.tail();
  const size_t stored = tail.find_column(LayerAccess::spec(scorer));
  const int64_t next = layer.next_position();
  const bool has_pins = scorer.pins({next, 1, next}).sinks > 0;
  // The column of a scorer that is not entrywise is its tally.
  const bool takes_stored = stored != 0 && scorer.needs().entrywise && !has_pins;
  if (takes_stored && !cache.has_frozen_entries()) return ops::rank_of_last(tail.plane(stored), tail.segments());
  const at::Tensor scores =
      takes_stored ? cache.open_column(LayerAccess::spec(scorer)) : scores_with_pins(layer, scorer);
  return ops::rank_of_last(scores, detail::packed_segments(LayerAccess::lengths(layer)));
}

Layer with_earlier(const Layer& layer, const at::Tensor& queries, const at::Tensor& hidden_states) {
  Layer longer = layer;
  Activations& activations = LayerAccess::activations(longer);
  activations.queries = after_earlier(queries, activations.queries, layer.tokens());
  activations.hidden_states = after_earlier(hidden_states, activations.hidden_states, layer.tokens());
  return longer;
}

at::Tensor attention_from_newest(const Layer& layer) {
  if (!LayerAccess::parts(layer).cache->sealed().empty()) {  // Only a view leaves their share to the sinks there.
    return scoring::pack(layer,
                         [](const LayerView& view) { return view.with_last_queries(1).received_attention().mean(1); });
  }
  return ops::received_attention(layer.activations().queries.slice(0, -1), layer.next_position() - 1,
                                 LayerAccess::tail(layer).rows(),
                                 detail::attention_options(layer.model(), layer.index()))
      .mean(0);
}

void check_pins(const Layer& layer, std::string_view source, Pins pins, int64_t kept) {
  const int64_t sinks = layer.first_visible() > 0 ? 0 : pins.sinks;
  const int64_t pinned = sinks + pins.recent;
  const int64_t candidates = std::min(scoring::basis(layer, 0), layer.next_position() - layer.first_visible());
  if (pinned == 0 || pinned < kept || kept >= candidates) return;
  // Among the turns of a chat some are always short, which says nothing about the settings.
  const bool is_short_turn = layer.phase() == Phase::context && candidates < 4 * pinned;
  if (is_short_turn && LayerAccess::parts(layer).is_chat) return;
  layer.warn(fmt::format(
      "the sinks and the recent window that {} always keeps took its whole budget in a compression, so its scores "
      "chose nothing and the answer may loop; raise the budget or shrink the window",
      source));
}

void check_pins(const Layer& layer, const Scorer& scorer, Pins pins, int64_t kept) {
  if (scorer.pins_every_entry()) pins.recent = 0;
  check_pins(layer, scorer.press_name(), pins, kept);
}

}  // namespace scoring

void detail::update_tally(Layer& layer, const Scorer& scorer) {
  if (scorer.needs().entrywise) fail("{} cannot be entrywise and keep a tally", scorer.press_name());
  const std::string& column = LayerAccess::spec(scorer);
  int64_t& updated_until = layer.state().counter("tally " + column);
  if (updated_until == layer.next_position()) return;
  const auto updated = [&](const LayerView& view) { return LayerAccess::updated_tally(view, scorer); };
  layer.set_column(column, scoring::pack(layer, updated));
  updated_until = layer.next_position();
}

}  // namespace kvpress
