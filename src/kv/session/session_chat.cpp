#include "session/session_chat.hpp"

#include "core/fail.hpp"
#include "session/chat_bounds.hpp"

namespace kvpress::detail {
namespace {

/// Calls `visit` with each rounded part that is not protected, and its bytes. A calibration counts with its first part.
void for_pressed_blocks(const LayerCache& cache, const std::function<void(const Coverage&, int64_t bytes)>& visit) {
  const at::Tensor* calibration = nullptr;
  for (const CachePart& part : cache.rounded()) {
    const int64_t end = part.coverage().end;
    const auto holds_it = [end](const SealedPart& sealed) {
      return sealed.hold != Hold::fixed && sealed.rows.coverage().first < end && end <= sealed.rows.coverage().end;
    };
    const bool is_first = std::exchange(calibration, part.calibration().get()) != part.calibration().get();
    if (std::ranges::any_of(cache.sealed(), holds_it))
      visit(part.coverage(), part.bytes() + (is_first ? static_cast<int64_t>(calibration->nbytes()) : 0));
  }
}

}  // namespace

void SessionChat::let_wait(int64_t count) {
  if (count < 0 || count > std::ssize(tokens_) || !state_.cursor.waiting.empty())
    fail("{} cannot let {} of {} tokens wait", state_.settings.press->press_name(), count, tokens_.size());
  state_.cursor.waiting.assign(tokens_.end() - count, tokens_.end());
  tokens_.resize(tokens_.size() - count);
  if (count == 0 || tokens_.empty()) return;
  for (SessionLayer& layer : state_.layers) {
    if (layer.is_pressed()) layer.cache.seal_back(state_.cursor.tokens_seen - count);
  }
}

std::optional<int64_t> SessionChat::longest_chunk() const {
  const std::optional<ChatBounds> bounds = chat_bounds(state_);
  return bounds ? std::optional(bounds->chunk) : std::nullopt;
}

int64_t SessionChat::excess_bytes() const {
  const std::optional<ChatBounds> bounds = chat_bounds(state_);
  if (!bounds) return 0;
  int64_t bytes = 0;
  for (const Block& block : blocks()) bytes += block.bytes;
  return std::max<int64_t>(0, bytes - bounds->pressed_bytes);
}

std::vector<ChatHistory::Block> SessionChat::blocks() const {
  std::map<int64_t, Block> by_end;
  for (const SessionLayer& layer : state_.layers) {
    if (!layer.is_pressed()) continue;
    for_pressed_blocks(layer.cache, [&](const Coverage& coverage, int64_t bytes) {
      Block& block = by_end.try_emplace(coverage.end, Block{{coverage.first, coverage.end}}).first->second;
      block.range.first = std::min(block.range.first, coverage.first);
      block.bytes += bytes;
    });
  }
  std::vector<Block> all;
  for (const auto& [end, block] : by_end) all.push_back(block);
  return all;
}

void SessionChat::replace(TokenRange range, std::span<const Replacement> replacements) {
  const int64_t layers = std::ranges::count_if(state_.layers, &SessionLayer::is_pressed);
  if (!replacements.empty() && std::ssize(replacements) != layers)
    fail("{} gave replacements for {} of {} layers", state_.settings.press->press_name(), replacements.size(), layers);
  for (size_t next = 0; SessionLayer& layer : state_.layers) {
    if (!layer.is_pressed()) continue;
    layer.cache.replace_rounded(range,
                                replacements.empty() ? std::span<const RoundedBlock>() : replacements[next++].rounded);
  }
}

}  // namespace kvpress::detail
