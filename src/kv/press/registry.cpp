#include <kvpress/press/registry.hpp>
#include <set>

#include "core/fail.hpp"
#include "core/suggest.hpp"
#include "press/options.hpp"

namespace kvpress {

using detail::fail;
using detail::fold_name;
using detail::SpecNode;

class Registry::Builder {
 public:
  explicit Builder(const std::vector<Entry>& entries) : entries_(entries) {}

  /// Null for `none`.
  std::unique_ptr<BasePress> build(const SpecNode& node) const {
    if (node.kind != SpecNode::call) fail("expected the name of a press, but got {}", node.source.substr(0, 60));
    if (node.is_word("none")) return nullptr;
    const Entry& entry = find(node.text);
    std::unique_ptr<BasePress> press = entry.make();
    const std::vector<Option> options = press->list_options();
    std::set<std::string_view> given;
    for (const SpecNode& item : node.items) {
      const Option& option =
          item.key.empty() ? next_inner(entry.name, options, given, item) : named(entry.name, options, item.key);
      const bool is_new = given.insert(option.name).second;
      if (!is_new && !item.key.empty()) fail("{}: {} is given twice", entry.name, option.name);
      assign(entry.name, option, item);
    }
    return press;
  }

 private:
  const Entry& find(const std::string& name) const {
    std::vector<std::string> names{"none"};
    for (const Entry& entry : entries_) {
      // Python's class names, such as SnapKVPress, work too.
      if (fold_name(name) == fold_name(entry.name) || fold_name(name) == fold_name(entry.name) + "press") return entry;
      names.push_back(entry.name);
    }
    fail("unknown press '{}'{}", name.substr(0, 60), detail::suggest(fold_name(name), names));
  }

  static const Option& named(std::string_view press, const std::vector<Option>& options, const std::string& key) {
    std::vector<std::string> names;
    for (const Option& option : options) {
      if (option.name == key) return option;
      names.emplace_back(option.name);
    }
    fail("{} has no parameter '{}'{}", press, key.substr(0, 60), detail::suggest(key, names));
  }

  static const Option& next_inner(std::string_view press, const std::vector<Option>& options,
                                  const std::set<std::string_view>& given, const SpecNode& item) {
    for (const Option& option : options) {
      const bool takes_many = std::holds_alternative<std::vector<AnyPress>*>(option.field);
      if (detail::is_for_presses(option) && (takes_many || !given.contains(option.name))) return option;
    }
    fail("{}: unexpected argument {}; parameters are given as name=value", press, item.source.substr(0, 60));
  }

  void assign(std::string_view press, const Option& option, const SpecNode& value) const {
    if (!detail::is_for_presses(option)) return detail::assign_value(press, option, value);
    auto* const* const list = std::get_if<std::vector<AnyPress>*>(&option.field);
    if (list != nullptr && value.kind == SpecNode::list) {
      for (const SpecNode& item : value.items) assign(press, option, item);
      return;
    }
    std::unique_ptr<BasePress> inner = build(value);
    detail::HandleBase& handle = list != nullptr ? (*list)->emplace_back() : *detail::handles_of(option)[0];
    try {
      handle.reset(std::move(inner));
    } catch (const InputError& error) {
      fail("{}: {}", press, error.what());
    }
  }

  const std::vector<Entry>& entries_;
};

std::unique_ptr<BasePress> Registry::Entry::make() const {
  std::unique_ptr<BasePress> press = factory();
  // Null would pass for `none`, and compress nothing.
  if (!press) fail("the factory of {} returned no press", name);
  return press;
}

void Registry::add_factory(std::string_view name, std::string_view summary,
                           std::function<std::unique_ptr<BasePress>()> factory) {
  const auto in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, in_word) || !detail::parse_spec(name).is_bare_word()) {
    fail("a press cannot be named {:?}: use letters, digits and underscores", name);
  }
  const auto same = [&](const Entry& entry) { return fold_name(entry.name) == fold_name(name); };
  if (fold_name(name) == "none" || std::ranges::any_of(entries_, same)) fail("there is already a press named {}", name);
  if (!factory) fail("the press {} needs a factory", name);
  entries_.insert(std::ranges::upper_bound(entries_, name, {}, &Entry::name),
                  {std::string(name), std::string(summary), std::move(factory)});
}

AnyPress Registry::make(std::string_view spec, std::optional<Budget> budget) const {
  std::unique_ptr<BasePress> press = Builder(entries_).build(detail::parse_spec(spec));
  AnyPress handle;
  handle.reset(std::move(press));
  return budget ? handle.with(*budget) : handle;
}

std::vector<PressDescription> Registry::describe() const {
  std::vector<PressDescription> descriptions;
  for (const Entry& entry : entries_) {
    const std::shared_ptr<BasePress> press = entry.make();
    descriptions.push_back({entry.name, entry.summary, {}, press});
    for (const Option& option : press->list_options()) {
      const std::string value = detail::format_value(option);
      descriptions.back().parameters.push_back(
          {std::string(option.name), value == "none" ? "" : value, std::string(option.help)});
    }
  }
  return descriptions;
}

}  // namespace kvpress
