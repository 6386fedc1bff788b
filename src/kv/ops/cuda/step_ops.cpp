// The fronts of GpuOps.
#include "ops/cuda/fronts.hpp"

namespace kvpress::ops::cuda {
namespace {

const float* floats_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

void launch_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon, const at::Tensor& output,
                 bool accumulate) {
  const Scope scope(input);
  launcher::rms_norm(matrix(input), weight.const_data_ptr<float>(), static_cast<float>(epsilon), matrix(output),
                     accumulate, scope.stream);
}

void launch_gate(const at::Tensor& both, Activation activation, const at::Tensor& output) {
  const Scope scope(both);
  launcher::gate(matrix(both), activation == Activation::silu, matrix(output), scope.stream);
}

void launch_heads(const at::Tensor& queries, const at::Tensor& keys, const detail::HeadTransform& transform) {
  const Scope scope(queries);
  launcher::prepare_heads(heads_job(queries, keys, transform), scope.stream);
}

at::Tensor launch_sampling(const at::Tensor& logits, std::span<const Draw> draws) {
  const Scope scope(logits);
  const int64_t vocabulary = logits.size(1);
  std::vector<launcher::Draw> table;
  std::vector<int32_t> penalised;
  for (const Draw& draw : draws) {
    table.push_back({.point = draw.point,
                     .temperature = draw.temperature,
                     .top_p = draw.top_p,
                     .top_k = static_cast<int32_t>(std::min(draw.top_k, vocabulary)),
                     .forced = static_cast<int32_t>(draw.forced.value_or(-1)),
                     .penalty = static_cast<float>(draw.penalty),
                     .first_penalised = static_cast<int32_t>(penalised.size()),
                     .penalised = static_cast<int32_t>(draw.penalised.size())});
    for (const TokenId token : draw.penalised) penalised.push_back(static_cast<int32_t>(token));
  }
  const at::Tensor table_there = scope.upload(table);
  const at::Tensor penalised_there = scope.upload(penalised);
  const at::Tensor scratch = scope.empty({penalised.empty() ? 0 : logits.numel()}, at::kFloat);
  at::Tensor choices = scope.empty({logits.size(0), 2}, at::kFloat);
  launcher::sample({.logits = logits.const_data_ptr<float>(),
                    .sequences = logits.size(0),
                    .vocabulary = vocabulary,
                    .draws = items_in<launcher::Draw>(table_there),
                    .penalised = items_in<int32_t>(penalised_there),
                    .scratch = scratch.data_ptr<float>(),
                    .choices = choices.data_ptr<float>()},
                   scope.stream);
  return choices;
}

void launch_merge(const PartialAttention& partial, const at::Tensor& output) {
  const Scope scope(output);
  const auto by_query = [](const at::Tensor& outputs) { return matrix(outputs.view({-1, outputs.size(-1)})); };
  launcher::MergeJob job{.own = by_query(partial.own),
                         .own_log_sums = partial.own_log_sums.const_data_ptr<float>(),
                         .heads = partial.own.size(0),
                         .group = partial.own.size(2),
                         .output = by_query(output)};
  if (partial.shared.defined()) {
    job.shared = by_query(partial.shared);
    job.shared_log_sums = partial.shared_log_sums.const_data_ptr<float>();
    job.shared_lengths = partial.shared_lengths.const_data_ptr<int32_t>();
  }
  launcher::merge_partial_attention(job, scope.stream);
}

std::vector<launcher::Rows> packed_rows(std::span<const int64_t> lengths) {
  std::vector<launcher::Rows> heads;
  for (const int64_t length : lengths)
    heads.push_back({heads.empty() ? 0 : heads.back().first + heads.back().count, length});
  return heads;
}

at::Tensor launch_moments(const at::Tensor& vectors, std::span<const int64_t> lengths) {
  const Scope scope(vectors);
  at::Tensor moments = scope.empty({std::ssize(lengths), 2, vectors.size(1)}, at::kFloat);
  launcher::channel_moments(matrix(vectors), packed_rows(lengths), moments.data_ptr<float>(), scope.stream);
  return moments;
}

void launch_encoding(const HeadsToEncode& heads, const at::Tensor& rows, std::span<const Segment> places) {
  const Scope scope(rows);
  std::vector<launcher::EncodedHead> table;
  for (size_t h = 0; h < places.size(); ++h)
    table.push_back({{heads.heads[h].offset, heads.heads[h].length}, places[h].offset});
  launcher::encode_calibrated(matrix(heads.vectors), table, items_in<uint16_t>(heads.calibration), heads.are_keys,
                              heads.format, bytes(rows), scope.stream);
}

void launch_copies(std::span<const RowCopy> copies) {
  const Scope scope(*copies[0].from);
  std::vector<launcher::ByteCopy> table;
  for (const auto& [from, rows, to, first_target_row] : copies) {
    const int64_t each = row_bytes(*from);
    if (rows.length > 0)
      table.push_back({bytes(*from) + rows.offset * each, bytes(*to) + first_target_row * each, rows.length * each});
  }
  launcher::copy_bytes(table, scope.stream);
}

void launch_writes(std::span<const ColumnRows> tails, const at::Tensor& values) {
  const Scope scope(values);
  std::vector<float*> cells;
  for (const auto& [column, heads] : tails) {
    for (const Segment& head : heads) cells.push_back(column.data_ptr<float>() + head.end() - 1);
  }
  const at::Tensor table = scope.upload(cells);
  launcher::write_cells(items_in<float*>(table), values.const_data_ptr<float>(), values.numel(), scope.stream);
}

at::Tensor launch_ranks(std::span<const ScoredSequence> sequences) {
  const Scope scope(sequences[0][0].column);
  const int64_t heads = std::ssize(sequences[0][0].heads);
  std::vector<launcher::Scores> runs;
  std::vector<int64_t> ends;
  for (const ScoredSequence& parts : sequences) {
    for (int64_t h = 0; h < heads; ++h) {
      for (const ColumnRows& part : parts)
        runs.push_back({part.column.const_data_ptr<float>() + part.heads[h].offset, part.heads[h].length});
      ends.push_back(std::ssize(runs));
    }
  }
  const at::Tensor runs_there = scope.upload(runs);
  const at::Tensor ends_there = scope.upload(ends);
  at::Tensor ranks = scope.empty({std::ssize(sequences), heads}, at::kFloat);
  launcher::rank_of_last_in_runs(items_in<launcher::Scores>(runs_there), items_in<int64_t>(ends_there), ranks.numel(),
                                 ranks.data_ptr<float>(), scope.stream);
  return ranks;
}

at::Tensor launch_evictions(std::span<const JudgedTail> tails, const at::Tensor& scores) {
  const Scope scope(scores);
  std::vector<launcher::JudgedHead> heads;
  std::vector<launcher::Plane> planes;
  int64_t most_planes = 0;
  for (const JudgedTail& part : tails) {
    for (const Segment& head : part.heads) {
      heads.push_back({.tail = {head.end() - part.tail, part.tail},
                       .first_plane = static_cast<int32_t>(planes.size()),
                       .planes = static_cast<int32_t>(part.planes.size()),
                       .threshold = part.threshold});
    }
    for (const at::Tensor& plane : part.planes) planes.push_back({bytes(plane), bytes(plane), row_bytes(plane)});
    most_planes = std::max(most_planes, std::ssize(part.planes));
  }
  const at::Tensor heads_there = scope.upload(heads);
  const at::Tensor planes_there = scope.upload(planes);
  at::Tensor outcomes = scope.empty({scores.size(0), 1 + scores.size(1)}, at::kLong);
  launcher::evict_judged({.heads = items_in<launcher::JudgedHead>(heads_there),
                          .planes = items_in<launcher::Plane>(planes_there),
                          .scores = scores.const_data_ptr<float>(),
                          .sequences = scores.size(0),
                          .heads_of_each = scores.size(1),
                          .most_planes = most_planes,
                          .outcomes = outcomes.data_ptr<int64_t>()},
                         scope.stream);
  return outcomes;
}

}  // namespace

launcher::HeadsJob heads_job(const at::Tensor& queries, const at::Tensor& keys,
                             const detail::HeadTransform& transform) {
  return {.queries = vectors(queries),
          .keys = vectors(keys),
          .tokens = queries.size(0),
          .query_heads = queries.size(1),
          .heads = keys.size(1),
          .dim = keys.size(2),
          .query_norm = floats_or_null(transform.query_norm),
          .key_norm = floats_or_null(transform.key_norm),
          .epsilon = static_cast<float>(transform.epsilon),
          .cos = floats_or_null(transform.cos),
          .sin = floats_or_null(transform.sin),
          .pairs = transform.cos.defined() ? transform.cos.size(1) : 0};
}

const GpuOps& gpu_only_ops() {
  static constexpr GpuOps kernels{.rms_norm = launch_norm,
                                  .gate = launch_gate,
                                  .prepare_heads = launch_heads,
                                  .decode_table = make_decode_table,
                                  .list_parts = list_parts,
                                  .sample = launch_sampling,
                                  .unpack_heads = launch_unpacking,
                                  .merge_attention = launch_merge,
                                  .channel_moments = launch_moments,
                                  .encode_heads = launch_encoding,
                                  .copy_rows = launch_copies,
                                  .write_newest = launch_writes,
                                  .rank_of_newest = launch_ranks,
                                  .evict_judged = launch_evictions};
  return kernels;
}

}  // namespace kvpress::ops::cuda
