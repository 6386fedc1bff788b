// The fronts of the ops that a CPU has too.
#include "ops/cuda/ops.hpp"

#include <c10/util/CallOnce.h>

#include "ops/cuda/fronts.hpp"
#include "ops/tensor_cores.hpp"

namespace kvpress::ops::cuda {
namespace {

std::vector<launcher::Plane> describe(Planes planes, Planes compacted) {
  std::vector<launcher::Plane> result;
  for (size_t i = 0; i < planes.size(); ++i)
    result.push_back({bytes(planes[i]), bytes(compacted[i]), row_bytes(planes[i])});
  return result;
}

launcher::CacheHead from_row(const CachedHeads& cache, int64_t row, int64_t length) {
  const int64_t offset = row * cache.format.bytes();
  return {bytes(cache.keys) + offset, bytes(cache.values) + offset, cache.positions.data_ptr<int32_t>() + row, length};
}

/// Completes `job`, which says what to choose, and runs it.
Compacted run_select(const Scope& scope, launcher::SelectJob job, Heads heads, std::span<const Quota> quotas,
                     Planes planes, int64_t kept) {
  std::vector<launcher::SelectHead> table;
  for (size_t h = 0; h < heads.size(); ++h) {
    const Quota quota = quotas.empty() ? Quota() : quotas[h];
    table.push_back({heads[h].offset, heads[h].length, quota.first, quota.last, quota.best});
  }
  Compacted result{empty_planes(planes, kept + std::ssize(heads) * job.slack),
                   scope.empty({std::ssize(heads)}, at::kLong), scope.empty({1}, at::kLong)};
  const std::vector<launcher::Plane> moves = describe(planes, result.planes);
  job.heads = table;
  job.planes = moves;
  job.counts = result.counts.data_ptr<int64_t>();
  job.nan_found = result.nan_found.data_ptr<int64_t>();
  const at::Tensor workspace = scope.empty({launcher::select_workspace_bytes(table)}, at::kByte);
  launcher::select_and_compact(job, bytes(workspace), scope.stream);
  return result;
}

Compacted run_top(const TopK& top, Planes planes, int64_t slack, bool* mask) {
  return run_select(Scope(top.scores),
                    {.scores = top.scores.const_data_ptr<float>(),
                     .shared = top.shared,
                     .positions = top.shared > 0 ? top.positions.const_data_ptr<int32_t>() : nullptr,
                     .mask = mask,
                     .slack = slack},
                    top.heads, top.quotas, planes, total_kept(top));
}

Selected select_mask(const TopK& top) {
  const at::Tensor keep = at::empty_like(top.scores, at::kBool);
  const Compacted result = run_top(top, {}, 0, keep.data_ptr<bool>());
  return {keep, result.counts, result.nan_found};
}

Compacted compact_by_top(Planes planes, const TopK& top, int64_t slack) { return run_top(top, planes, slack, nullptr); }

Compacted compact_by_mask(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack) {
  Compacted result = run_select(Scope(keep), {.given_mask = keep.const_data_ptr<bool>(), .slack = slack}, heads, {},
                                planes, keep.sum().item<int64_t>());
  result.nan_found.reset();
  return result;
}

MaskedKeys list_masked(const at::Tensor& scores, float threshold) {
  const Scope scope(scores);
  const at::Tensor dense = scores.contiguous();
  MaskedKeys masked{scope.empty(scores.sizes(), at::kInt), scope.empty({scores.size(0)}, at::kLong),
                    scope.empty({1}, at::kLong).zero_()};
  launcher::masked_key_indices(dense.const_data_ptr<float>(), dense.size(0), dense.size(1), threshold,
                               masked.indices.data_ptr<int32_t>(), masked.counts.data_ptr<int64_t>(),
                               masked.nan_found.data_ptr<int64_t>(), scope.stream);
  return masked;
}

void evict_in_place(Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked) {
  const Scope scope(masked.indices);
  std::vector<launcher::Rows> tails;
  for (const Segment& head : heads) tails.push_back({head.end() - tail, tail});
  launcher::evict_tail(describe(planes, planes), tails, masked.indices.const_data_ptr<int32_t>(),
                       masked.indices.size(1), masked.counts.const_data_ptr<int64_t>(), scope.stream);
}

at::Tensor rank_last(const at::Tensor& scores, Heads heads) {
  const Scope scope(scores);
  std::vector<launcher::Rows> rows;
  for (const Segment& head : heads) rows.push_back({head.offset, head.length});
  at::Tensor ranks = scope.empty({std::ssize(heads)}, at::kFloat);
  launcher::rank_of_last(scores.const_data_ptr<float>(), rows, ranks.data_ptr<float>(), scope.stream);
  return ranks;
}

void append_rows(const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first_position) {
  const Scope scope(keys);
  std::vector<launcher::CacheHead> heads;
  for (const Segment& head : cache.heads) heads.push_back(from_row(cache, head.end(), 0));
  launcher::append(heads, cache.format, vectors(keys), vectors(values), keys.size(0), first_position, scope.stream);
}

/// `vectors` as tensor cores read them: of `type`, in aligned words. Those of a real model are so already.
at::Tensor in_words(const at::Tensor& vectors, at::ScalarType type) {
  if (vectors.scalar_type() == type && has_aligned_words(vectors)) return vectors;
  at::DimVector shape(vectors.sizes());
  shape.back() = in_whole_words(shape.back());
  at::Tensor padded = at::zeros(shape, vectors.options().dtype(type));
  padded.slice(-1, 0, vectors.size(-1)).copy_(vectors);
  return padded;
}

at::Tensor launch_received(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                           const AttentionOptions& options, Gather gather, bool on_tensor_cores) {
  const Scope scope(queries);
  std::vector<launcher::CacheHead> heads;
  for (const Segment& head : cache.heads) heads.push_back(from_row(cache, head.offset, head.length));
  const int64_t group = queries.size(1) / std::ssize(heads);
  at::Tensor output = scope.empty({group, total_length(cache.heads)}, at::kFloat);
  const launcher::ReceivedJob job{.on_tensor_cores = on_tensor_cores,
                                  .heads = heads,
                                  .group = group,
                                  .format = cache.format,
                                  .queries = vectors(queries),
                                  .tokens = queries.size(0),
                                  .first_position = first_position,
                                  .scale = static_cast<float>(options.scale),
                                  .sliding_window = options.sliding_window,
                                  .peak = gather == Gather::peak,
                                  .output = output.data_ptr<float>()};
  const at::Tensor workspace = scope.empty({launcher::received_workspace_bytes(job)}, at::kByte);
  launcher::received_attention(job, bytes(workspace), scope.stream);
  return output;
}

at::Tensor receive(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                   const AttentionOptions& options, Gather gather) {
  if (queries.element_size() != 2 || cache.format.dim > launcher::max_head_dim)
    return launch_received(queries, first_position, cache, options, gather, /*on_tensor_cores=*/false);
  const at::ScalarType type = product_type(queries.scalar_type(), cache);
  CachedHeads keys = cache;
  keys.keys = keys.values = in_words(cache.keys, type);
  keys.format = {row_type(type), keys.keys.size(1)};
  return launch_received(in_words(queries, type), first_position, keys, options, gather, /*on_tensor_cores=*/true);
}

int64_t free_bytes_on(c10::Device device) {
  const c10::DeviceGuard guard(device);
  return launcher::free_bytes();
}

int64_t multiprocessors_of(c10::Device device) {
  const c10::DeviceGuard guard(device);
  return launcher::multiprocessor_count();
}

/// Every op asks, so each device is probed once.
const char* kernel_fault_on(c10::Device device) {
  struct Probe {
    c10::once_flag done;
    const char* fault = nullptr;
  };
  static std::array<Probe, std::numeric_limits<c10::DeviceIndex>::max() + 1> probes;
  if (!device.has_index()) device = c10::impl::getDeviceGuardImpl(device.type())->getDevice();
  Probe& probe = probes[device.index()];
  c10::call_once(probe.done, [&] {
    const c10::DeviceGuard guard(device);
    probe.fault = launcher::kernel_fault();
  });
  return probe.fault;
}

}  // namespace

const Backend* backend() {
  static const Backend kernels{.ops = {select_mask, compact_by_mask, compact_by_top, list_masked, evict_in_place,
                                       rank_last, append_rows, attend, receive, &gpu_only_ops()},
                               .max_head_dim = launcher::max_head_dim,
                               .max_sampled_vocabulary = launcher::max_sampled_vocabulary,
                               .kernel_fault = kernel_fault_on,
                               .free_bytes = free_bytes_on,
                               .multiprocessors = multiprocessors_of,
                               .graph_recorder = graph_recorder};
  return &kernels;
}

}  // namespace kvpress::ops::cuda
