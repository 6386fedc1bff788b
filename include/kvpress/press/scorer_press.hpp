#pragma once

#include <ATen/ATen.h>

#include <kvpress/press/base_press.hpp>
#include <kvpress/press/editing.hpp>
#include <kvpress/press/layer.hpp>
#include <kvpress/press/scoring.hpp>

namespace kvpress {

/// The base of a press with its own ratio or count, as two options of its spec.
class PressWithBudget : public BasePress {
 public:
  std::optional<double> compression_ratio;
  std::optional<int64_t> budget;

  static void budget_options(auto& self, auto&& option) {
    option("compression_ratio", self.compression_ratio, "the fraction of entries to remove", Range::ratio());
    option("budget", self.budget, "the entries to keep per head, in place of a ratio", Range::at_least(1));
  }

  void set_budget(Budget wanted) override {
    compression_ratio = wanted.as_ratio();
    budget = wanted.as_count();
  }

  std::optional<Budget> target() const override {
    if (compression_ratio && budget) refuse("give compression_ratio or budget, not both");
    if (budget) return Budget::count(*budget);
    return compression_ratio ? std::optional(Budget::ratio(*compression_ratio)) : std::nullopt;
  }
};

/// A press that brings a layer down to a budget, which its `compression_ratio` or `budget` holds. Alone, it does so
/// after each step of the context.
class BudgetedPress : public PressWithBudget {
 public:
  static constexpr std::string_view kind = "a press that takes a budget";

  /// Wrappers call this with their own budget.
  virtual void compress(Layer& layer, Budget wanted) const = 0;

  void after_attention(Layer& layer) const override {
    if (const auto wanted = target_or_warn(layer)) compress(layer, *wanted);
  }

  /// Its own budget, else that of the press it wraps.
  std::optional<Budget> target() const override {
    const std::optional<Budget> own = PressWithBudget::target();
    return own || inner_presses().empty() ? own : inner_presses().front()->target();
  }

 protected:
  std::optional<Budget> target_or_warn(const Layer& layer) const {
    const auto wanted = target();
    if (!wanted) layer.warn(std::string(press_name()) + " has no compression ratio or budget, so it evicts nothing");
    return wanted;
  }
};

/// A press that only chooses which entries stay.
class Selector : public BudgetedPress {
 public:
  static constexpr std::string_view kind = "a press that only selects entries";

  virtual Selection select(const Layer& layer, Budget wanted) const = 0;
  /// This layer's part of a budget for the whole model.
  virtual Budget layer_budget(const Layer& /*layer*/, Budget wanted) const { return wanted; }

  void compress(Layer& layer, Budget wanted) const override {
    const Budget own = layer_budget(layer, wanted);
    if (layer.exceeds(own)) layer.keep(select(layer, own));
  }
};

/// A press that scores entries. Each head keeps its pinned entries and then its highest scores.
class Scorer : public Selector {
 public:
  static constexpr std::string_view kind = "a scorer";

  /// [heads, entries]. Higher stays; of equal scores the later token stays; NaN is an error.
  virtual at::Tensor score(const LayerView& view) const = 0;
  virtual Pins pins(const Extent& /*extent*/) const { return {}; }
  /// With Needs::tally, called once after every step's attention, before anything is evicted. Returns what
  /// view.tally() is from now on: [heads, entries]. The view has the queries of exactly the step's tokens, and their
  /// hidden states if needs() asks for any.
  virtual at::Tensor update(const LayerView& /*view*/) const { refuse("it asks for a tally, but has no update()"); }
  /// Promises that it is entrywise, pins nothing, leaves observe() as it is, and reads only its options, the layer's
  /// index, and the view's keys, values and hidden states. Decoding presses on a GPU then score the new tokens of a
  /// whole batch in one call.
  virtual bool scores_any_sequence() const { return false; }

  Selection select(const Layer& layer, Budget wanted) const override {
    Selection selection{.scores = scoring::score(layer, *this, wanted), .source = press_name()};
    for (int64_t head = 0; head < layer.heads(); ++head) {
      const int64_t kept = layer.kept(wanted, head);
      const Pins pinned = scoring::pins(layer, *this, head, kept);
      selection.quotas.push_back(scoring::quota(layer, head, pinned, kept));
      scoring::check_pins(layer, *this, pinned, kept);
    }
    return selection;
  }

  void observe(Layer& layer) const override {
    BasePress::observe(layer);
    if (needs().tally) detail::update_tally(layer, *this);
    if (stores_scores()) scoring::store_scores(layer, *this);
  }

  /// Activations are gone by the next step, so entrywise scores that come from them are stored.
  bool stores_scores() const {
    const Needs own = needs();
    return own.entrywise && (own.hidden_states > 0 || own.queries > 0);
  }

  /// True of a scorer such as streaming_llm, whose window is whatever the budget allows.
  bool pins_every_entry() const { return pins({.entries = 1 << 20, .queries = 1, .kept = 1 << 20}).recent >= 1 << 20; }

  /// For a wrapper that judges each generated token as it enters: throws unless this scorer can.
  void require_judges_newest(std::string_view wrapper) const {
    const std::string both = std::string(wrapper) + ": " + std::string(press_name());
    if (needs().every_token) throw InputError(both + " needs a whole context, which does not exist while decoding");
    if (pins({.entries = 1 << 20, .queries = 1, .kept = 1 << 19}).recent > 0) {
      throw InputError(both + " always pins the newest token, so nothing would ever be evicted");
    }
  }
};

/// Int64: how many values along `dim` rank below each. Of equal values, the later ranks higher.
inline at::Tensor ranks(const at::Tensor& values, int64_t dim = -1) {
  return values.argsort(/*stable=*/true, dim).argsort(dim);
}

/// `base` with each of `rows` added to the row that `index` (int64) names. Tensor::index_add does that too, but on a
/// GPU in any order, so that its sums differ from run to run.
inline at::Tensor add_rows(const at::Tensor& base, const at::Tensor& index, const at::Tensor& rows) {
  // Each is the one that keeps an order on its device.
  return base.is_cpu() ? base.index_add(0, index, rows)
                       : base.index_put(c10::List<std::optional<at::Tensor>>({index}), rows, /*accumulate=*/true);
}

using AnyBudgeted = Handle<BudgetedPress>;
using AnySelector = Handle<Selector>;
using AnyScorer = Handle<Scorer>;

/// floor_share(), but a share above 0 is never rounded away.
inline int64_t share_or_one(int64_t whole, double fraction) {
  return whole > 0 && fraction > 0 ? std::max<int64_t>(1, floor_share(whole, fraction)) : 0;
}

/// The base of a selector that works with the scores of `press`, and shares a budget among layers as that one does.
template <std::derived_from<Selector> Base>
struct ScorerWrapper : Base {
  AnyScorer press;

  Budget layer_budget(const Layer& layer, Budget wanted) const override { return press->layer_budget(layer, wanted); }
};

template <class Derived>
using ScorerPress = Press<Derived, Scorer>;

}  // namespace kvpress
