#include "engine/prefix_store.hpp"

#include <fmt/ranges.h>

#include "session/chat_bounds.hpp"
#include "session/rope_range.hpp"

namespace kvpress::detail {
namespace {

/// Each file holds a whole prefix. So one that only leads to a saved one gets a file only if its last span looks like a
/// document. The sizes of such files grow geometrically.
bool ends_with_document(std::span<const ContextSpan> spans) {
  size_t all = 0;
  for (const ContextSpan& span : spans) all += span.tokens.size();
  return spans.back().tokens.size() >= std::max<size_t>(256, all / 3);
}

}  // namespace

PrefixStore::Settings PrefixStore::settings_of(const Session& session, const GenerationRequest& request,
                                               int64_t chunk) {
  const PromptInfo& prompt = request.prompt;
  return fmt::format("{} {} {} {} {} {:?}{}", session.settings_key(), chunk, static_cast<bool>(prompt.encode),
                     prompt.closing, prompt.earlier, request.prefix_salt, is_in_long_range(session) ? " long" : "");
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
                                                  Extent least) {
  auto found = path(settings, spans);
  mark_used(found);
  if (found.size() == spans.size() && found.back()->extensions > 0) found.back()->is_wanted = true;
  while (!found.empty() && !found.back()->session) found.pop_back();
  if (found.empty()) return std::nullopt;
  const Prefix& prefix = *found.back();
  const Extent fed = prefix.unfed_tokens == 0
                         ? Extent{found.size()}
                         : Extent{found.size() - 1, std::ssize(prefix.place->first.tokens) - prefix.unfed_tokens};
  if (fed <= least) return std::nullopt;
  return Hit{prefix.session->fork(), fed};
}

void PrefixStore::note_asked(const Settings& settings, std::span<const ContextSpan> spans) {
  const auto found = path(settings, spans);
  for (const auto prefix : found) prefix->is_asked = prefix == found.back();
  if (!found.empty()) drop_waiting_turns(*found.back());
}

void PrefixStore::add(const Settings& settings, std::span<const ContextSpan> spans, const Session& session,
                      int64_t unfed_tokens) {
  auto found = path(settings, spans);
  auto& [stored_settings, first_spans] = *roots_.try_emplace(settings).first;
  for (const ContextSpan& span : spans.subspan(found.size())) {
    Prefix* const parent = found.empty() ? nullptr : &*found.back();
    Children& siblings = parent != nullptr ? parent->children : first_spans;
    found.push_back(
        prefixes_.insert(prefixes_.end(), {.settings = &stored_settings, .parent = parent, .siblings = &siblings}));
    if (parent != nullptr) ++parent->extensions;
    found.back()->place = siblings.emplace(span, found.back()).first;
  }
  mark_used(found);
  Prefix& prefix = *found.back();
  if (prefix.session && prefix.unfed_tokens <= unfed_tokens) return;
  prefix.session = session.fork();
  prefix.unfed_tokens = unfed_tokens;
  ledger_.remove(std::exchange(prefix.blocks, session.shared_blocks()));
  ledger_.add(prefix.blocks);
  ByteLedger own;
  own.add(prefix.blocks);
  for (Prefix* part = prefix.parent; part != nullptr; part = part->parent)
    part->is_copied = part->is_copied || own.cost(part->blocks) > 0;
  drop_waiting_turns(prefix);
}

/// Else a chat's older prefixes would together hold all of its turns uncompressed.
void PrefixStore::drop_waiting_turns(Prefix& newest) {
  constexpr int64_t spared = 2;  // For a client that asks again, or edits its last message
  int64_t age = 1;
  for (Prefix* part = newest.parent; part != nullptr; part = part->parent, ++age) {
    if (age > spared && part->session && part->is_copied && part->only_leads_on() && has_waiting_turns(*part->session))
      drop_session(*part);
  }
}

void PrefixStore::save(const Prefix& prefix) {
  if (!folder_ || !prefix.session || prefix.unfed_tokens > 0) return;
  const bool is_on_the_way = prefix.only_leads_on() && (prefix.is_within_file || !prefix.children.empty());
  std::vector<ContextSpan> spans;
  for (const Prefix* part = &prefix; part != nullptr; part = part->parent) spans.push_back(part->place->first);
  std::ranges::reverse(spans);
  if ((is_on_the_way && !ends_with_document(spans)) || !folder_->save({*prefix.settings, spans}, *prefix.session))
    return;
  for (Prefix* part = prefix.parent; part != nullptr; part = part->parent) part->is_within_file = true;
}

void PrefixStore::save_all() {
  for (const Prefix& prefix : prefixes_) save(prefix);
}

void PrefixStore::drop_session(Prefix& prefix) {
  save(prefix);
  ledger_.remove(std::exchange(prefix.blocks, {}));
  prefix.session.reset();
}

void PrefixStore::drop_oldest() {
  Prefix& leaf = prefixes_.front();
  drop_session(leaf);
  leaf.siblings->erase(leaf.place);
  if (leaf.parent == nullptr && leaf.siblings->empty()) roots_.erase(roots_.find(*leaf.settings));
  prefixes_.pop_front();
}

void PrefixStore::trim(int64_t bytes, const ByteLedger& in_use) {
  if (ledger_.bytes() <= bytes) return;
  const auto is_too_much = [&] { return ledger_.bytes_beyond(in_use) > bytes; };
  for (Prefix& prefix : prefixes_) {
    if (!prefix.session || !prefix.is_copied || !prefix.only_leads_on() || prefix.children.empty()) continue;
    if (!is_too_much()) break;
    drop_session(prefix);
  }
  while (!prefixes_.empty() && (!prefixes_.front().session || is_too_much())) drop_oldest();
}

}  // namespace kvpress::detail
