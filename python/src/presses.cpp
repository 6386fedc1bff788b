#include <c10/util/Type.h>

#include <kvpress/press/scorer_press.hpp>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/session/contract.hpp>

#include "bindings.hpp"

namespace kvpress::python {
namespace {

py::object tree_of(const BasePress* press);

/// An option's type as Python spells it, and its value. Inner presses are trees.
struct TypeAndValue {
  using Result = std::pair<std::string, py::object>;

  Result operator()(bool* flag) const { return {"bool", py::cast(*flag)}; }
  Result operator()(std::integral auto* number) const { return {"int", py::cast(*number)}; }
  Result operator()(std::floating_point auto* number) const { return {"float", py::cast(*number)}; }
  Result operator()(std::optional<int64_t>* number) const { return {"int | None", py::cast(*number)}; }
  Result operator()(std::optional<double>* number) const { return {"float | None", py::cast(*number)}; }
  Result operator()(std::string* text) const { return {"str | None", text->empty() ? py::none() : py::cast(*text)}; }
  Result operator()(std::vector<double>* list) const { return {"list[float]", py::cast(*list)}; }
  Result operator()(detail::HandleBase* inner) const { return {"PressLike", tree_of(inner->get())}; }
  Result operator()(std::vector<AnyPress>* presses) const {
    py::list trees;
    for (const AnyPress& inner : *presses) trees.append(tree_of(inner.get()));
    return {"list[BasePress]", trees};
  }
};

py::object tree_of(const BasePress* press) {
  if (press == nullptr) return py::none();
  const std::unique_ptr<BasePress> copy = press->clone();
  py::list options;
  for (const Option& option : copy->list_options()) {
    const auto [type, value] = std::visit(TypeAndValue(), option.field);
    options.append(py::dict("name"_a = option.name, "type"_a = type, "value"_a = value, "help"_a = option.help));
  }
  return py::dict("name"_a = press->press_name(), "options"_a = options);
}

py::list describe_builtin_presses() {
  py::list all;
  for (const PressDescription& description : builtin_presses().describe()) {
    const BasePress& press = *description.prototype;
    const std::string qualified = c10::demangle(typeid(press).name());
    all.append(py::dict("class_name"_a = qualified.substr(qualified.rfind(':') + 1), "summary"_a = description.summary,
                        "is_scorer"_a = dynamic_cast<const Scorer*>(&press) != nullptr,
                        "defaults"_a = tree_of(&press)));
  }
  return all;
}

AnyPress make(const Registry& registry, std::string_view spec, std::optional<double> ratio,
              std::optional<int64_t> count) {
  if (ratio && count) throw InputError("give compression_ratio or budget, not both");
  if (ratio) return registry.make(spec, Budget::ratio(*ratio));
  return registry.make(spec, count ? std::optional(Budget::count(*count)) : std::nullopt);
}

std::vector<std::string> check(const Registry& registry, std::string_view spec,
                               const std::shared_ptr<ModelInfo>& given) {
  const std::shared_ptr<const ModelInfo> model = given ? given : std::make_shared<ModelInfo>(contract_model());
  // Assets that do not fit the model are bad input, and no fault of their press.
  bind_press(registry.make(spec), model);
  return check_contract(registry, spec, *model);
}

}  // namespace

AnyPress bind_press(const AnyPress& press, const std::shared_ptr<const ModelInfo>& model) {
  return downloader().retry([&] { return press.bound_to(model); });
}

void bind_presses(py::module_& module) {
  module.def("describe_builtin_presses", describe_builtin_presses);

  py::class_<AnyPress>(module, "Press")
      .def_property_readonly("spec", [](const AnyPress& press) { return press.spec(); })
      .def("tree", [](const AnyPress& press) { return tree_of(press.get()); })
      .def("needs", [](const AnyPress& press) { return press ? press->needs() : Needs(); })
      .def_property_readonly("runs_model",
                             [](const AnyPress& press) { return press && press->schedule().whole_context; })
      .def_property_readonly("reads_question",
                             [](const AnyPress& press) { return press && press->schedule().question; })
      .def(
          "bound_to",
          [](const AnyPress& press, const std::shared_ptr<ModelInfo>& model) { return bind_press(press, model); },
          WithoutGil());

  py::class_<Registry>(module, "Registry")
      .def(py::init([] { return builtin_presses(); }))
      .def("names",
           [](const Registry& registry) {
             std::vector<std::string> names;
             for (const PressDescription& press : registry.describe()) names.push_back(press.name);
             return names;
           })
      .def("make", make, "spec"_a, "compression_ratio"_a = py::none(), "budget"_a = py::none())
      .def("check_contract", check, WithoutGil());
}

}  // namespace kvpress::python
