#include "auto/older_turns.hpp"

#include <kvpress/press/rereading.hpp>
#include <kvpress/presses/auto.hpp>
#include <numeric>

#include "auto/chunk_study.hpp"

namespace kvpress::fitting {
namespace {

using Block = ChatHistory::Block;

/// In the first layer's state. Int32 [tokens, 2]: a position and its token.
constexpr const char* text_name = "auto.text";

std::vector<TokenId> remembered_text(Runner& runner, TokenRange range) {
  const at::Tensor all = runner.layers().front().state().tensor(text_name);
  if (!all.defined() || all.dim() != 2 || all.size(1) != 2) return {};
  const at::Tensor pairs = all.cpu().to(at::kInt);
  const at::Tensor positions = pairs.select(1, 0);
  const at::Tensor tokens = pairs.select(1, 1).masked_select((positions >= range.first) & (positions < range.end));
  return {tokens.const_data_ptr<TokenId>(), tokens.const_data_ptr<TokenId>() + tokens.size(0)};
}

/// The places of `blocks`, from the one that is largest for its age. So a token's bytes come to fall with the root of
/// its age.
std::vector<size_t> by_size_for_age(std::span<const Block> blocks, int64_t now) {
  std::vector<size_t> places(blocks.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, std::greater(), [&](size_t place) {
    const auto [range, bytes] = blocks[place];
    return static_cast<double>(bytes) / static_cast<double>(range.size()) *
           std::sqrt(static_cast<double>(now - range.first));
  });
  return places;
}

/// The size to fit it to next.
int64_t smaller_bytes(Runner& runner, const Block& block) {
  return std::max(block.bytes / 2, block.range.size() * uncompressed_token_bytes(runner) / AutoPress::most_shrink);
}

bool has_room_to_fit(Runner& runner, const Block& block) {
  return least_working_bytes(runner, block.range, smaller_bytes(runner, block)) <= runner.spare_bytes().value_or(0);
}

/// The first of `blocks` and those that follow it without a gap, as far as they can be fitted together.
Block joined(Runner& runner, std::span<const Block> blocks) {
  Block all = blocks.front();
  for (const Block& next : blocks.subspan(1)) {
    const Block more{{all.range.first, next.range.end}, all.bytes + next.bytes};
    if (next.range.first != all.range.end || more.range.size() > AutoPress::most_fitted_tokens ||
        !has_room_to_fit(runner, more))
      break;
    all = more;
  }
  return all;
}

/// Returns whether that has made it much smaller.
bool fit_again(Runner& runner, ChatHistory& chat, const Block& block) {
  const int64_t bytes = smaller_bytes(runner, block);
  const bool gains = 4 * std::max(bytes, least_bytes_of_a_chunk(runner)) <= 3 * block.bytes;
  if (!gains || !has_room_to_fit(runner, block)) return false;
  // A chat that had no limit at first has forgotten its text, and the newest turns' queries must do.
  std::vector<TokenId> text = remembered_text(runner, {block.range.first - lead_in_tokens, block.range.end});
  if (text.empty()) text.assign(runner.tokens().begin(), runner.tokens().end());
  std::vector<Replacement> replacements = empty_replacements(runner);
  const ChunkStudy study(runner, {block.range, text, bytes}, 0);
  study.compress(bytes, replacements, study.bytes());
  runner.hold(0);
  chat.replace(block.range, replacements);
  return true;
}

}  // namespace

void let_turns_wait(Runner& runner, ChatHistory& chat, int64_t least_block) {
  // Larger blocks compress better, and the turns that wait for one should be a small share of the cache.
  constexpr int64_t blocks_in_a_chat = 48;
  constexpr int64_t most_block = 512;
  int64_t block = std::clamp(runner.range().first / blocks_in_a_chat, least_block, std::max(least_block, most_block));
  if (const std::optional<int64_t> chunk = chat.longest_chunk()) block = std::min(block, *chunk / 2);
  const int64_t newest = runner.range().size() - chat.waiting_tokens();
  const bool is_of_a_document = runner.later_tokens() > 0 || !runner.prompt().earlier.empty();
  if (newest == 0 || newest >= block || (is_of_a_document && runner.range().size() >= AutoPress::least_tokens)) return;
  chat.let_wait(chat.waiting_tokens() >= block ? newest : runner.range().size());
}

void make_room(Runner& runner, ChatHistory& chat) {
  const Layer& layer = runner.layers().front();
  while (chat.excess_bytes() > 0) {
    const std::vector<Block> blocks = chat.blocks();
    if (blocks.empty()) return;
    const auto shrinks = [&](size_t place) {
      return fit_again(runner, chat, joined(runner, std::span(blocks).subspan(place)));
    };
    if (std::ranges::any_of(by_size_for_age(blocks, layer.next_position()), shrinks)) {
      layer.warn("the cache limit has made auto compress older turns further");
    } else {
      chat.replace(blocks.front().range, {});
      layer.warn("the cache limit has made auto drop the oldest turns, so the model no longer sees them");
    }
  }
}

void remember_text(Runner& runner) {
  if (runner.chat() == nullptr || !runner.spare_bytes()) return;
  const std::span<const TokenId> tokens = runner.tokens();
  const at::Tensor positions = at::arange(runner.range().first, runner.range().end, at::kInt);
  const at::Tensor pairs = at::stack({positions, at::tensor(at::ArrayRef(tokens.data(), tokens.size()))}, 1);
  Layer& layer = runner.layers().front();
  layer.state().push(text_name, upload(pairs, layer.device()), layer.model().max_positions);
}

}  // namespace kvpress::fitting
