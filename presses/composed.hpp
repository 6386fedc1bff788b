#pragma once

#include <kvpress/press/runner.hpp>
#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// Applies presses to the context one after another; each ratio is of what the earlier ones left. A budget from the
/// caller is the overall one, and the last member that takes a budget meets it.
struct ComposedPress : Press<ComposedPress, PressWithBudget> {
  static constexpr std::string_view name = "composed";
  static constexpr std::string_view summary = "applies several presses in turn";
  std::vector<AnyPress> presses;

  explicit ComposedPress(std::vector<AnyPress> members = {}) : presses(std::move(members)) {}

  static void options(auto& self, auto&& option) { option("presses", self.presses, "in the order in which they act"); }

  void validate() const override {
    if (presses.empty()) refuse("it needs presses, as in composed(snapkv(compression_ratio=0.5), think)");
    for (const AnyPress& member : presses) {
      if (!member) refuse("none cannot be a member");
      const std::string who(member->press_name());
      const Schedule when = member->schedule();
      const Needs what = member->needs();
      if (when.decoding || when.question)
        refuse(who + " acts after the context; prefill_decoding combines the two phases");
      if (&member == &presses.front()) continue;
      if (member->needs_whole_context()) refuse(who + " needs the uncompressed context, so it must come first");
      if (schedule().whole_context && (!is_budgeted(member) || what.output_projection ||
                                       (!what.entrywise && what.queries + what.hidden_states > 0))) {
        refuse(who + " needs the context's step, which is over when " + std::string(presses[0]->press_name()) +
               " acts");
      }
    }
    if (target() && (closing() == nullptr || (*closing())->schedule().whole_context)) {
      throw TakesNoBudget("composed: no member can meet an overall budget; give the members their own");
    }
  }

  Schedule schedule() const override { return {.whole_context = presses.front()->schedule().whole_context}; }

  void after_attention(Layer& layer) const override {
    schedule().whole_context ? presses.front()->after_attention(layer) : apply(layer, 0);
  }

  void after_context(Runner& runner) const override {
    presses.front()->after_context(runner);
    for (Layer& layer : runner.layers()) apply(layer, 1);
  }

 private:
  static bool is_budgeted(const AnyPress& member) {
    return dynamic_cast<const BudgetedPress*>(member.get()) != nullptr;
  }

  const AnyPress* closing() const {
    const auto last = std::find_if(presses.rbegin(), presses.rend(), is_budgeted);
    return last == presses.rend() ? nullptr : &*last;
  }

  void apply(Layer& layer, size_t first) const {
    Layer whole = layer;
    for (size_t i = first; i < presses.size(); ++i) {
      if (i > 0) scoring::rebase(layer, presses[i - 1]->target());
      if (target() && &presses[i] == closing()) {
        static_cast<const BudgetedPress&>(*presses[i]).compress(whole, *target());
      } else {
        presses[i]->after_attention(layer);
      }
    }
  }
};

}  // namespace kvpress
