#include "engine/prefix_store.hpp"

#include <fmt/ranges.h>

#include "session/state.hpp"

namespace kvpress::detail {

std::vector<SharedBlock> sealed_blocks(const Session::State& state) {
  std::vector<SharedBlock> blocks;
  for (const Session::State::LayerState& layer : state.layers) {
    for (const SealedPart& part : layer.cache.sealed()) blocks.push_back({part.rows.identity(), part.rows.bytes()});
    for (const CachePart& part : layer.cache.rounded()) blocks.push_back({part.identity(), part.bytes()});
    for (const auto& calibration : layer.cache.calibrations())
      blocks.push_back({calibration, static_cast<int64_t>(calibration->nbytes())});
  }
  return blocks;
}

PrefixStore::Settings PrefixStore::settings_of(const Session& session, const PromptInfo& prompt, int64_t chunk) {
  const Session::State& state = state_of(session);
  // Two classes may go by one name.
  const BasePress* const press = state.press.get();
  const std::string_view press_class = press != nullptr ? typeid(*press).name() : "";
  return fmt::format("{:?} {} {} {} {} {} {} {} {} {} {}", state.press.spec(), press_class, state.is_chat,
                     name_of(state.cache_type()), state.options.seed, state.options.protected_tokens,
                     state.options.cache_limit, chunk, static_cast<bool>(prompt.encode), prompt.closing,
                     prompt.earlier);
}

auto PrefixStore::path(const Settings& settings, std::span<const ContextSpan> spans)
    -> std::vector<std::list<Prefix>::iterator> {
  std::vector<std::list<Prefix>::iterator> found;
  const auto root = roots_.find(settings);
  if (root == roots_.end()) return found;
  for (const Children* children = &root->second; const ContextSpan& span : spans) {
    const auto child = children->find(span);
    if (child == children->end()) break;
    found.push_back(child->second);
    children = &child->second->children;
  }
  return found;
}

void PrefixStore::mark_used(std::span<const std::list<Prefix>::iterator> path) {
  for (size_t i = path.size(); i > 0; --i) prefixes_.splice(prefixes_.end(), prefixes_, path[i - 1]);
}

std::optional<PrefixStore::Hit> PrefixStore::find(const Settings& settings, std::span<const ContextSpan> spans,
                                                  size_t least_spans) {
  const auto found = path(settings, spans);
  mark_used(found);
  if (found.size() <= least_spans) return std::nullopt;
  return Hit{found.back()->session.fork(), found.size()};
}

void PrefixStore::add(const Settings& settings, std::span<const ContextSpan> spans, const Session& session) {
  auto found = path(settings, spans);
  if (found.size() + 1 != spans.size()) return;
  Children& siblings = found.empty() ? roots_[settings] : found.back()->children;
  const auto prefix =
      prefixes_.insert(prefixes_.end(), {session.fork(), sealed_blocks(state_of(session)), {}, &siblings, {}});
  prefix->place = siblings.emplace(spans.back(), prefix).first;
  ledger_.add(prefix->blocks);
  found.push_back(prefix);
  mark_used(found);
}

void PrefixStore::trim(int64_t bytes, const ByteLedger& in_use) {
  if (ledger_.bytes() <= bytes) return;
  while (!prefixes_.empty() && ledger_.bytes_beyond(in_use) > bytes) {
    const Prefix& leaf = prefixes_.front();
    ledger_.remove(leaf.blocks);
    leaf.siblings->erase(leaf.place);
    prefixes_.pop_front();
  }
  std::erase_if(roots_, [](const auto& root) { return root.second.empty(); });
}

}  // namespace kvpress::detail
