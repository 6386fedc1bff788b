#include <kvpress/press/registry.hpp>
#include <kvpress/press/scorer_press.hpp>

#include "bindings.hpp"
#include "core/fail.hpp"

namespace kvpress::python {
namespace {

/// What a Python scorer is shown, with the built-in scorers that it may call.
struct Shown {
  const LayerView& view;
  std::span<const AnyPress> inner;
};
using LentView = Lent<const Shown>;

/// The methods of a Python object that the library calls. Those that it lacks are None.
struct Hooks {
  std::string name;
  py::object score;
  py::object update;
  py::object pins;
  bool derives_from_builtin = false;  ///< Its base is then the first of its inner scorers.
};

class PythonScorer final : public Scorer {
 public:
  /// Presses are copied and dropped without the GIL, so they share their hooks.
  PythonScorer(Hooks hooks, const Needs& own)
      : hooks_(new Hooks(std::move(hooks)), [](const Hooks* last) { in_python([&] { delete last; }); }), needs_(own) {}

  std::string_view press_name() const override { return hooks_->name; }
  std::unique_ptr<BasePress> clone() const override { return std::make_unique<PythonScorer>(*this); }

  std::vector<Option> list_options() override {
    std::vector<Option> list;
    auto add = [&list](std::string_view name, auto& field, std::string_view help, Range range = {}) {
      list.push_back({name, &field, help, range});
    };
    budget_options(*this, add);
    add("presses", inner_scorers_, "the built-in scorers that it calls");
    add("parameters", parameters_, "its attributes");
    add("code", code_, "a digest of its methods");
    add("inputs", inputs_, "in a sweep, a digest of all that it can read");
    return list;
  }

  Needs needs() const override {
    Needs all = needs_;
    for (const AnyPress& inner : inner_scorers_) all.include(inner->needs());
    return all;
  }

  void validate() const override {
    if (const Scorer* const own = base(); own != nullptr && own->schedule().whole_context)
      refuse(fmt::format("{} chooses among all layers at once, so it cannot be a base class", own->press_name()));
  }
  Budget layer_budget(const Layer& layer, Budget wanted) const override {
    const Scorer* const own = base();
    return own != nullptr ? own->layer_budget(layer, wanted) : wanted;
  }

  at::Tensor score(const LayerView& view) const override { return call(hooks_->score, "score", view); }
  at::Tensor update(const LayerView& view) const override {
    return hooks_->update.is_none() ? Scorer::update(view) : call(hooks_->update, "update", view);
  }
  Pins pins(const Extent& extent) const override {
    if (hooks_->pins.is_none()) return {};
    return in_python([&] { return result_as<Pins>(hooks_->pins(Extent(extent)), "pins", "Pins"); });
  }

 private:
  const Scorer* base() const {
    const bool has_base = hooks_->derives_from_builtin && !inner_scorers_.empty();
    return has_base ? dynamic_cast<const Scorer*>(inner_scorers_.front().get()) : nullptr;
  }

  template <class Result>
  Result result_as(const py::object& result, std::string_view method, std::string_view expected) const {
    py::detail::make_caster<Result> caster;
    if (caster.load(result, /*convert=*/false)) return py::detail::cast_op<Result>(caster);
    refuse(fmt::format("{}() must return {}, but returned {}", method, expected, Py_TYPE(result.ptr())->tp_name));
  }

  at::Tensor call(const py::object& hook, std::string_view method, const LayerView& view) const {
    const Shown shown{view, inner_scorers_};
    return in_python([&] { return result_as<at::Tensor>(LentView::to(hook, shown), method, "a tensor"); });
  }

  std::shared_ptr<const Hooks> hooks_;
  Needs needs_;
  std::vector<AnyPress> inner_scorers_;
  // These only tell one scorer from another, in stored scores, saved caches and the results of sweeps.
  std::string parameters_;
  std::string code_;
  std::string inputs_;
};

void add_scorer(Registry& registry, const std::string& name, const Needs& needs, py::object score, py::object update,
                py::object pins, bool derives_from_builtin) {
  const PythonScorer scorer({name, std::move(score), std::move(update), std::move(pins), derives_from_builtin}, needs);
  registry.add_factory(name, "written in Python", [scorer] { return scorer.clone(); });
}

/// Torch has no read-only tensors, and numpy and `.data` write without a trace. So Python gets a copy of any tensor
/// whose memory the library also holds. One that was computed for this call is handed over as it is.
at::Tensor unshared(at::Tensor tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 ? std::move(tensor) : tensor.clone();
}

int64_t unshared(int64_t number) { return number; }

/// The scores of the inner scorer that has this spec, and its pins.
std::pair<at::Tensor, Pins> inner_scores(const LentView& shown, const std::string& spec) {
  const auto found = std::ranges::find(shown->inner, spec, [](const AnyPress& press) { return press.spec(); });
  if (found == shown->inner.end()) detail::fail("a scorer that calls {} must have it as an attribute or a base", spec);
  const auto& scorer = dynamic_cast<const Scorer&>(**found);
  return {unshared(shown->view.score(scorer)), shown->view.pins(scorer)};
}

/// [heads, group, queries, entries]
at::Tensor all_attention(const LayerView& view) {
  std::vector<at::Tensor> tiles;
  view.for_attention_tiles([&](int64_t /*first_query*/, const at::Tensor& weights) { tiles.push_back(weights); });
  return at::cat(tiles, 2);
}

void bind_view(py::module_& module) {
  py::class_<LentView> view(module, "LayerView",
                            "What a scorer sees: heads of equal length. That is all of a layer's if their lengths are "
                            "equal, and else one at a time. Tensors are float32 unless stated, and are the scorer's "
                            "own: writing to them does not reach the cache.");
  const auto method = [&view](const char* name, auto read, const char* help) {
    view.def(name, [read](const LentView& shown) { return unshared(std::invoke(read, shown->view)); }, help);
  };
  method("layer_index", &LayerView::layer_index, "Counts the layers that have attention.");
  method("first_head", &LayerView::first_head, "The index of this view's first head in its layer.");
  method("heads", &LayerView::heads, "The number of heads in this view.");
  method("entries", &LayerView::entries, "The number of entries in each head.");
  method("kept", &LayerView::kept, "The budget of each head; all its entries if there is none.");
  method("next_position", &LayerView::next_position, "The number of tokens seen.");
  method("keys", &LayerView::keys, "[heads, entries, dim], as attention reads them.");
  method("keys_before_rope", &LayerView::keys_before_rope, "[heads, entries, dim]");
  method("values", &LayerView::values, "[heads, entries, dim]");
  method("positions", &LayerView::positions, "[heads, entries], int64: each entry's token.");
  method("key_norms", &LayerView::key_norms, "[heads, entries], without a copy of the keys.");
  method("value_norms", &LayerView::value_norms, "[heads, entries], without a copy of the values.");
  method("tally", &LayerView::tally, "[heads, entries]: what update() last gave each entry, and 0 for a new one.");
  method("query_count", &LayerView::query_count, "The recent queries on hand: at most as many as needs() asks for.");
  method("query_positions", &LayerView::query_positions, "[queries], int64");
  method("queries", &LayerView::queries, "[heads, group, queries, dim], as attention used them.");
  method("queries_before_rope", &LayerView::queries_before_rope, "[heads, group, queries, dim]");
  method("received_attention", &LayerView::received_attention, "[heads, group, entries]: the sum over the queries.");
  method("peak_attention", &LayerView::peak_attention, "[heads, group, entries]: the highest from any query.");
  method("attention", all_attention, "[heads, group, queries, entries]. The two reductions need far less memory.");
  method("hidden_states", &LayerView::hidden_states, "[tokens, hidden]; for an entrywise scorer, each entry's.");
  method("output_projection", &LayerView::output_projection, "[heads, group, dim, hidden]");
  view.def(
      "generator", [](const LentView& shown, int64_t seed) { return shown->view.generator(seed); }, "seed"_a = 0,
      "On the CPU, and seeded by `seed`, the cache's seed and the view's place, so that a run repeats.");
  view.def("_inner_scores", inner_scores);
  view.def("_model", [](const LentView& shown) { return shown->view.model(); });
  view.def("_scale", [](const LentView& shown) { return shown->view.scale(); });
  view.def("_shape", [](const LentView& shown) {
    const auto [query_heads, kv_heads, head_dim] = shown->view.shape();
    return std::tuple(query_heads, kv_heads, head_dim);
  });
  view.def("_angles", [](const LentView& shown, const at::Tensor& positions) {
    Rope::Angles angles = shown->view.rope().angles(positions);
    return std::pair(unshared(std::move(angles.cos)), unshared(std::move(angles.sin)));
  });
}

int64_t checked_count(int64_t count, std::string_view name) {
  if (count < 0) detail::fail("{} must be 0 or more, but got {}", name, count);
  return std::min(count, Needs::all);
}

Needs make_needs(int64_t queries, int64_t hidden_states, bool output_projection, bool tally, bool entrywise,
                 bool same_for_all_heads) {
  return {.queries = checked_count(queries, "queries"),
          .hidden_states = checked_count(hidden_states, "hidden_states"),
          .output_projection = output_projection,
          .entrywise = entrywise,
          .same_for_all_heads = same_for_all_heads,
          .tally = tally};
}

}  // namespace

void bind_scorers(py::module_& module) {
  py::class_<Needs>(module, "Needs",
                    "What a scorer reads besides the cache. `queries` and `hidden_states` count recent tokens, up to "
                    "Needs.ALL. `entrywise` promises that a score depends on its entry alone.")
      .def(py::init(&make_needs), py::kw_only(), "queries"_a = 0, "hidden_states"_a = 0, "output_projection"_a = false,
           "tally"_a = false, "entrywise"_a = false, "same_for_all_heads"_a = false)
      .def_readonly_static("ALL", &Needs::all)
      .def_readonly("queries", &Needs::queries)
      .def_readonly("hidden_states", &Needs::hidden_states)
      .def_readonly("output_projection", &Needs::output_projection);

  py::class_<Pins>(module, "Pins", "The first and the newest entries, which stay whatever their score.")
      .def(py::init([](int64_t sinks, int64_t recent) {
             return Pins{checked_count(sinks, "sinks"), checked_count(recent, "recent")};
           }),
           py::kw_only(), "sinks"_a = 0, "recent"_a = 0)
      .def_readonly("sinks", &Pins::sinks)
      .def_readonly("recent", &Pins::recent);

  py::class_<Extent>(module, "Extent", "What a scorer's pins may depend on.")
      .def_readonly("entries", &Extent::entries, "In the head.")
      .def_readonly("queries", &Extent::queries, "The recent queries on hand.")
      .def_readonly("kept", &Extent::kept, "The head's budget.");

  bind_view(module);
  module.def("add_scorer", add_scorer);
}

}  // namespace kvpress::python
