#include "auto/chunk_study.hpp"

#include <kvpress/ops/calibration.hpp>
#include <kvpress/ops/rows.hpp>
#include <kvpress/press/rereading.hpp>
#include <numbers>

#include "auto/refinement.hpp"
#include "auto/stack_rounding.hpp"

namespace kvpress::fitting {
namespace {

/// The fewer entries stay, the more it pays to work on them, and the less that costs.
struct Effort {
  int64_t passage_tokens = 56;
  int64_t most_queries = 2048;  ///< For each head
  /// For each round of pruning, how many times the final bytes its candidates take.
  std::vector<double> surpluses;
  int64_t last_steps = 0;  ///< Of refinement
  Narrowing narrowing;
};

constexpr int64_t shortest_passage = 28;
constexpr int64_t steps_in_a_round = 8;
/// A short text gets so many entries, even if its calibration uses up its bytes.
constexpr int64_t least_for_a_head = 8;

/// Of one entry in each head, with its bias. Without a `type`, in each layer's own.
int64_t token_bytes(Runner& runner, std::optional<RowType> type = std::nullopt) {
  int64_t bytes = 0;
  for (const Layer& layer : runner.layers()) {
    const RowFormat format{type.value_or(layer.format().type), layer.shape().head_dim};
    bytes += layer.heads() * bytes_per_entry(format, format, 1 + layer.column_count());
  }
  return bytes;
}

int64_t narrow_token_bytes(Runner& runner) { return token_bytes(runner, RowType::int4); }

/// For a chunk that is to have `bytes`.
Effort effort_for(Runner& runner, TokenRange range, int64_t bytes) {
  const double share = static_cast<double>(bytes) / static_cast<double>(range.size() * narrow_token_bytes(runner));
  // Without rounds, the others stand in less well for an evicted entry.
  if (share > 0.3) return {.passage_tokens = 112, .most_queries = 1536, .narrowing = {.loss = 1.0 / 200}};
  if (share > 0.25) return {.surpluses = {1.5}, .last_steps = 24};
  return {.most_queries = 3072,
          .surpluses = {1.9, 1.35},
          .last_steps = 48,
          .narrowing = share > 0.135 ? Narrowing() : Narrowing{RowType::int3, 1.0 / 16}};
}

/// Of one query in each head.
int64_t query_bytes(Runner& runner) {
  int64_t bytes = 0;
  for (const Layer& layer : runner.layers())
    bytes += layer.heads() * AttentionTarget::query_bytes(layer.shape().head_dim);
  return bytes;
}

int64_t least_queries(TokenRange range) { return range.size() / 2 + 4; }

/// The most that compress() holds beside the study: plain copies of the first candidates, and the result.
int64_t copy_bytes(Runner& runner, TokenRange range, int64_t bytes) {
  constexpr int64_t most_surplus = 3;  // In entries of 4 bits
  bytes = std::max(bytes, least_bytes_of_a_chunk(runner));
  const int64_t candidates = std::min(range.size(), most_surplus * bytes / narrow_token_bytes(runner) + 1);
  return candidates * token_bytes(runner) + bytes;
}

/// How many to sample for each head. More are better, as far as the cache's limit has room for them.
int64_t target_queries(Runner& runner, const Chunk& chunk, int64_t most, int64_t held_bytes) {
  constexpr int64_t for_an_entry = 12;
  const int64_t wanted = std::min(for_an_entry * chunk.range.size(), most);
  const std::optional<int64_t> spare = runner.spare_bytes();
  if (!spare) return wanted;
  // If any size may be tried, there are further studies, and results to compare.
  const int64_t free_bytes =
      chunk.bytes ? *spare - held_bytes - copy_bytes(runner, chunk.range, *chunk.bytes) : (*spare - held_bytes) / 4;
  return std::min(wanted, std::max(free_bytes / query_bytes(runner), least_queries(chunk.range)) / 4 * 4);
}

/// [queries], on the CPU: how many positions after its probe each query is to stand. A key that was fitted to queries
/// at one distance would not serve others, as RoPE turns them. A third stay, since the very next tokens read the chunk.
/// A third go to the end of its document. The others spread evenly over the orders of magnitude, in a chat far beyond.
at::Tensor later_positions(Runner& runner, int64_t queries) {
  constexpr int64_t rest_of_a_chat = 4096;
  const auto farthest = static_cast<double>(runner.later_tokens() + (runner.chat() != nullptr ? rest_of_a_chat : 0));
  if (farthest == 0) return at::zeros({queries});
  const double nearest = std::min(32.0, farthest);
  const at::Tensor draws = 3 * evenly_spread(queries, std::numbers::sqrt2) - 2;
  return at::where(draws >= 0, nearest * at::pow(farthest / nearest, draws), (draws >= -1) * runner.later_tokens());
}

int64_t bytes_of(const Entries& entries) {
  return static_cast<int64_t>(entries.keys.nbytes() + entries.values.nbytes()) + 8 * entries.ids.size(0);
}

}  // namespace

int64_t uncompressed_token_bytes(Runner& runner) {
  int64_t bytes = 0;
  for (const Layer& layer : runner.layers())
    bytes += 2 * layer.heads() * RowFormat{ops::row_type(layer.model().dtype), layer.shape().head_dim}.bytes();
  return bytes;
}

int64_t least_bytes_of_a_chunk(Runner& runner) {
  int64_t bytes = least_for_a_head * narrow_token_bytes(runner);
  for (const Layer& layer : runner.layers()) bytes += calibration_bytes(layer.heads(), layer.shape().head_dim);
  return bytes;
}

int64_t least_working_bytes(Runner& runner, TokenRange range, int64_t bytes) {
  return least_queries(range) * query_bytes(runner) + copy_bytes(runner, range, bytes);
}

std::vector<Replacement> empty_replacements(Runner& runner) {
  std::vector<Replacement> all;
  for (const Layer& layer : runner.layers()) {
    const at::Tensor none = ops::empty_rows(0, layer.format(), layer.device());
    all.push_back({{at::empty({0}, at::kLong), none, none}});
  }
  return all;
}

int64_t bytes_of(Runner& runner, std::span<const Replacement> replacements) {
  int64_t bytes = 0;
  for (size_t i = 0; i < replacements.size(); ++i) {
    const auto add = [&](const Entries& entries) {
      bytes += bytes_of(entries) + 4 * runner.layers()[i].column_count() * entries.ids.size(0);
    };
    add(replacements[i].exact);
    at::Tensor counted;
    for (const RoundedBlock& block : replacements[i].rounded) {
      if (block.entries.ids.size(0) == 0) continue;
      add(block.entries);
      if (!std::exchange(counted, block.calibration).is_same(block.calibration))
        bytes += static_cast<int64_t>(block.calibration.nbytes());
    }
  }
  return bytes;
}

ChunkStudy::ChunkStudy(Runner& runner, const Chunk& chunk, int64_t held_bytes) : runner_(&runner), range_(chunk.range) {
  const Effort effort = chunk.bytes ? effort_for(runner, range_, *chunk.bytes) : Effort();
  // A short chunk needs several probes too, as it is their requests that resemble questions.
  const int64_t passage_tokens = std::clamp(range_.size() / 5, shortest_passage, effort.passage_tokens);
  const auto probes = rereading_probes(runner.prompt(), chunk.text, passage_tokens);
  int64_t probe_tokens = 0;
  for (const std::vector<TokenId>& probe : probes) probe_tokens += std::ssize(probe);
  const int64_t queries = target_queries(runner, chunk, effort.most_queries, held_bytes);
  for (const std::span<const Layer> alike : runs_of_alike(runner.layers()))
    stacks_.emplace_back(alike, std::min(queries, probe_tokens * alike.front().shape().group_size()));
  runner.hold(held_bytes + bytes());

  auto stack = stacks_.begin();
  std::vector<at::Tensor> scores;
  runner.probe_each(probes, range_, [&](const Layer& layer, const ProbeQueries& asked) {
    scores.push_back(study(*stack, std::ssize(scores), layer, asked));
    if (scores.size() < stack->layers.size()) return;
    scores_.push_back(at::cat(std::exchange(scores, {})));
    ++stack;
  });
  if (std::ranges::any_of(scores_, [](const at::Tensor& own) { return own.isnan().any().item<bool>(); }))
    throw InputError("auto: the model's attention is not finite; a weight may be damaged, or float16 may overflow");
}

at::Tensor ChunkStudy::study(const HeadStack& stack, int64_t index, const Layer& layer, ProbeQueries probes) const {
  const Entries packed = runner_->entries(layer, range_);
  if (packed.ids.size(0) == 0) return at::empty({0}, stack.value_mean.options());
  const HeadBatch all = HeadBatch::of_all(packed.lengths(layer.heads()), layer.device());
  const PaddedEntries entries = all.padded(packed);
  const Rope& rope = layer.view(0).rope();
  if (const at::Tensor offsets = later_positions(*runner_, probes.queries.size(1)); offsets.any().item<bool>())
    probes.queries = rope.shift(probes.queries, upload(offsets, layer.device()));
  const auto own = [&](const at::Tensor& by_head) { return stack.of_layer(by_head, index); };
  const at::Tensor squared_weights = study_attention(
      *runner_, probes, entries, sinks(), layer.format().type == RowType::bfloat16, stack.target.with_each(own));

  const auto but_sinks = [this](const at::Tensor& by_entry) { return by_entry.slice(1, sinks()); };
  const at::Tensor counts = but_sinks(entries.is_real).to(at::kFloat);
  const at::Tensor shares = (counts / counts.sum(1, true).clamp_min(1)).unsqueeze(1);
  const at::Tensor mean = own(stack.value_mean).copy_(at::bmm(shares, but_sinks(entries.values)));
  const at::Tensor spread = (entries.values - mean).square_().sum(2);
  // The scale of a head's values says nothing of its effect, so it cancels.
  const at::Tensor variance = (but_sinks(spread) * shares.squeeze(1)).sum(1, true);
  const at::Tensor least_variance = 1e-3 * mean.square().sum(2) + 1e-12;
  own(stack.value_variance).copy_(at::maximum(variance, least_variance));
  const at::Tensor query_sizes = ops::query_sizes(probes.queries.square().mean(1), rope.frequencies().size(0));
  own(stack.calibration).copy_(ops::calibrate(but_sinks(entries.keys), but_sinks(entries.values), query_sizes, counts));

  // Whatever is not finite becomes NaN, as infinity marks the sinks.
  const at::Tensor scores = squared_weights * spread / own(stack.value_variance);
  scores.add_(scores * 0).slice(1, 0, sinks()).add_(INFINITY);
  return all.packed(scores);
}

int64_t ChunkStudy::bytes() const {
  int64_t total = 0;
  for (const HeadStack& stack : stacks_)
    total += stack.heads() * stack.target.queries.size(1) * AttentionTarget::query_bytes(stack.dim());
  return total;
}

int64_t ChunkStudy::entry_bytes_in(int64_t bytes) const {
  for (const HeadStack& stack : stacks_) {
    bytes -= calibration_bytes(stack.heads(), stack.dim());
    bytes -= stack.heads() * sinks() * stack.entry_bytes(stack.layer().format().type);
  }
  return std::max(least_for_a_head * narrow_token_bytes(*runner_), bytes);
}

double ChunkStudy::unmet_score(int64_t bytes) const {
  const std::vector<Allotment> allotments = allot(stacks_, scores_, entry_bytes_in(bytes), Narrowing());
  double sum = 0;
  int64_t heads = 0;
  for (size_t i = 0; i < stacks_.size(); ++i) {
    sum += scores_[i].cpu().masked_fill(allotments[i].stays, 0).sum().item<double>();
    heads += stacks_[i].heads();
  }
  return sum / static_cast<double>(heads * range_.size());
}

std::vector<Entries> ChunkStudy::copies_of(std::span<const Allotment> allotments) const {
  std::vector<Entries> all;
  for (size_t i = 0; i < stacks_.size(); ++i) {
    std::vector<Entries> pieces;
    int64_t first_row = 0;
    for (const Layer& layer : stacks_[i].layers) {
      const Entries own = runner_->entries(layer, range_);
      Entries& kept = pieces.emplace_back(own.selected(allotments[i].stays.narrow(0, first_row, own.ids.size(0))));
      kept.ids += (std::ssize(pieces) - 1) * layer.heads() * ids_of_a_head;
      first_row += own.ids.size(0);
    }
    Entries& stacked = all.emplace_back(merge_entries(pieces));
    stacked.columns.emplace(logit_bias_column, at::zeros(stacked.ids.sizes(), scores_[i].options()));
  }
  return all;
}

void ChunkStudy::for_each_batch(
    const HeadStack& stack, const Entries& entries,
    const std::function<void(const HeadBatch&, const AttentionTarget&, PaddedEntries)>& work) const {
  const at::Device device = stack.layer().device();
  const std::vector<HeadBatch> batches =
      HeadBatch::cut(entries.lengths(stack.heads()), stack.target.queries.size(1), device);
  for_each_job(*runner_, device, std::ssize(batches), [&](int64_t job) {
    const HeadBatch& batch = batches[job];
    work(batch, batch.own(stack.target), batch.padded(entries));
  });
}

at::Tensor ChunkStudy::improve(const HeadStack& stack, Entries& entries) const {
  const at::Tensor scores = at::empty(entries.ids.sizes(), stack.value_mean.options());
  for_each_batch(stack, entries, [&](const HeadBatch& batch, const AttentionTarget& target, PaddedEntries own) {
    const at::Tensor variance = batch.own(stack.value_variance);
    const Fit fitted = fit(target, own, repeated_fits);
    refine_keys(target, fitted, own, variance, steps_in_a_round);
    const at::Tensor losses = loss_without_each(fitted, own.values - batch.own(stack.value_mean)) / variance;
    losses.slice(1, 0, sinks()).fill_(INFINITY);
    batch.put(scores, losses);
    batch.put(entries.keys, own.keys);
    batch.put(entries.values, own.values);
    batch.put(entries.columns.at(std::string(logit_bias_column)), own.bias);
  });
  return scores;
}

void ChunkStudy::compress(int64_t bytes, std::span<Replacement> replacements, int64_t held_bytes) const {
  const Effort effort = effort_for(*runner_, range_, bytes);
  const int64_t entry_bytes = entry_bytes_in(bytes);
  const auto allot_for = [&](size_t round, std::span<const at::Tensor> scores) {
    const double surplus = round < effort.surpluses.size() ? effort.surpluses[round] : 1;
    return allot(stacks_, scores, static_cast<int64_t>(surplus * static_cast<double>(entry_bytes)), effort.narrowing);
  };
  std::vector<Allotment> allotments = allot_for(0, scores_);
  for (size_t i = 0; i < stacks_.size(); ++i) {
    const int64_t plain_bytes = stacks_[i].entry_bytes(stacks_[i].layer().format().type);
    held_bytes += allotments[i].stays.sum().item<int64_t>() * plain_bytes;
  }
  runner_->hold(held_bytes + entry_bytes);
  std::vector<Entries> candidates = copies_of(allotments);

  for (size_t round = 1; round <= effort.surpluses.size(); ++round) {
    std::vector<at::Tensor> scores;
    for (size_t i = 0; i < stacks_.size(); ++i) scores.push_back(improve(stacks_[i], candidates[i]));
    allotments = allot_for(round, scores);
    for (size_t i = 0; i < stacks_.size(); ++i) candidates[i] = candidates[i].selected(allotments[i].stays);
  }

  for (size_t i = 0; i < stacks_.size(); ++i) {
    const HeadStack& stack = stacks_[i];
    const StackRounding rounding(stack, candidates[i], allotments[i].is_wide.masked_select(allotments[i].stays),
                                 effort.narrowing.type, sinks() > 0);
    for_each_batch(stack, candidates[i], [&](const HeadBatch& batch, const AttentionTarget& target, PaddedEntries own) {
      if (effort.last_steps > 0) {
        refine_keys(target, fit(target, own, repeated_fits), own, batch.own(stack.value_variance), effort.last_steps);
      }
      rounding.round(batch, target, std::move(own), /*spares_logits=*/effort.last_steps > 0);
    });
    rounding.add_to(replacements.first(stack.layers.size()), range_);
    replacements = replacements.subspan(stack.layers.size());
  }
}

}  // namespace kvpress::fitting
