#include "cli/twins/twin_checks.hpp"

#include "cli/twins/twin_inputs.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress::ops {
namespace {

template <auto Op, class... Arguments>
auto tuned(const Arguments&... arguments) {
  const KernelScope scope(Kernels::tuned);
  return Op(arguments...);
}

void require_same(const Compacted& got, const Compacted& expected, int64_t slack) {
  require_equal(got.counts, expected.counts, "the counts");
  std::vector<Segment> heads;
  for (int64_t h = 0; h < expected.counts.size(0); ++h)
    heads.push_back({h == 0 ? 0 : heads.back().end() + slack, expected.counts[h].item<int64_t>()});
  require_same_rows(got.planes, expected.planes, heads);
}

void check_select(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  const std::vector<std::vector<int64_t>> shapes{
      {0, 2100, 1, 0, 1024, 333, 0}, {700, 1025, 2}, {0}, std::vector<int64_t>(66, 3), {5, 1500}};
  for (int64_t round = 0; round < std::ssize(shapes); ++round) {
    Inputs inputs(seed + round, shapes[round]);
    std::vector<Quota> quotas;
    for (const Segment& head : inputs.heads) {
      const Quota pins{inputs.up_to(head.length / 8), inputs.up_to(head.length / 8)};
      const int64_t rest = head.length - pins.total();
      quotas.push_back(
          {pins.first, pins.last,
           round == 3 ? 0
                      : std::array{inputs.up_to(rest), rest, int64_t{0}}[head.length > 1024 ? 0 : inputs.up_to(2)]});
    }
    const std::vector<at::Tensor> planes = inputs.planes();
    TopK top{inputs.scores({total_length(inputs.heads)}, static_cast<int64_t>(seed) + round), inputs.heads, quotas, 0,
             planes.back()};
    if (round % 2 == 1) top.shared = (top.scores.size(0) - total_kept(top)) / 3;
    if (round == 4) top.scores[7] = NAN;
    const Selected expected = reference::select(top);
    const Compacted survivors = reference::compact(planes, inputs.heads, expected.keep, 2);

    const std::vector<at::Tensor> there = on(device, planes);
    top.scores = top.scores.to(device);
    top.positions = there.back();
    const Compacted fused = kernels.select_and_compact(there, top, 2);
    require_same(fused, survivors, 2);
    require_equal(fused.nan_found, expected.nan_found, "the NaN flags");
    if (round == 0) require_same(kernels.compact(there, inputs.heads, expected.keep.to(device), 2), survivors, 2);
    if (round == 1) require_equal(kernels.select(top).keep, expected.keep, "the masks");
  }
}

void check_threshold(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  for (const auto& [tail, judged] : {std::pair<int64_t, int64_t>{700, 600}, {129, 1}, {1, 1}, {4, 0}}) {
    Inputs inputs(seed, tail == 1 ? std::vector<int64_t>(66, 2) : std::vector{tail, tail + 300, tail + 1});
    const at::Tensor scores = inputs.scores({judged, std::ssize(inputs.heads)}, 2 * tail).t();
    if (tail == 129) scores[1] = NAN;
    const MaskedKeys expected = reference::masked_key_indices(scores, 0);
    const MaskedKeys got = kernels.masked_key_indices(scores.to(device), 0);
    require_equal(got.indices, expected.indices, "the indices");
    require_equal(got.counts, expected.counts, "the counts");
    require_equal(got.nan_found, expected.nan_found, "the NaN flags");

    const at::Tensor column = inputs.scores({inputs.rows}, 2);
    require_equal(kernels.rank_of_last(column.to(device), inputs.heads), reference::rank_of_last(column, inputs.heads),
                  "the ranks");

    const std::vector<at::Tensor> planes = inputs.planes();
    const std::vector<at::Tensor> there = on(device, planes);
    kernels.evict_tail(there, inputs.heads, tail, got);
    reference::evict_tail(planes, inputs.heads, tail, expected);
    for (int64_t h = 0; h < std::ssize(inputs.heads); ++h) inputs.heads[h].length -= expected.counts[h].item<int64_t>();
    require_same_rows(there, planes, inputs.heads);
  }
}

void check_append(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  for (const at::ScalarType type : floating_types) {
    const auto [tokens, dim, heads] =
        type == at::kHalf ? std::array<int64_t, 3>{1, 7, 66} : std::array<int64_t, 3>{3, 130, 3};
    Inputs inputs(seed, std::vector(heads, int64_t{type == at::kFloat ? 0 : 2}), tokens);
    const CachedHeads here = inputs.cache(dim, type);
    const CachedHeads there = on(device, here);
    const at::Tensor both = inputs.normal({tokens, 2 * heads, dim}).to(device.is_cpu() ? at::kFloat : type);
    const at::Tensor sent = on(device, both);
    reference::append(here, both.slice(1, 0, heads), both.slice(1, heads), 41);
    kernels.append(there, sent.slice(1, 0, heads), sent.slice(1, heads), 41);
    require_same_rows({there.keys, there.values, there.positions}, {here.keys, here.values, here.positions},
                      std::array{Segment{0, inputs.rows}});
  }
}

}  // namespace

DeviceOps tuned_ops() {
  return {[](const TopK& top) { return tuned<ops::select>(top); },
          [](Planes planes, Heads heads, const at::Tensor& keep, int64_t slack) {
            return tuned<compact>(planes, heads, keep, slack);
          },
          [](Planes planes, const TopK& top, int64_t slack) { return tuned<select_and_compact>(planes, top, slack); },
          [](const at::Tensor& scores, float threshold) { return tuned<masked_key_indices>(scores, threshold); },
          [](Planes planes, Heads heads, int64_t tail, const MaskedKeys& masked) {
            tuned<evict_tail>(planes, heads, tail, masked);
          },
          [](const at::Tensor& scores, Heads heads) { return tuned<rank_of_last>(scores, heads); },
          [](const CachedHeads& cache, const at::Tensor& keys, const at::Tensor& values, int64_t first) {
            tuned<append>(cache, keys, values, first);
          },
          [](const at::Tensor& queries, std::span<const AttentionSequence> sequences, const AttentionOptions& options) {
            return tuned<attention>(queries, sequences, options);
          },
          [](const at::Tensor& queries, int64_t first, const CachedHeads& cache, const AttentionOptions& options,
             Gather gather) {
            return gather == Gather::sum ? tuned<received_attention>(queries, first, cache, options)
                                         : tuned<peak_attention>(queries, first, cache, options);
          },
          cuda::backend() != nullptr ? cuda::backend()->ops.gpu_only : nullptr};
}

std::span<const TwinCheck> twin_checks() {
  using enum TwinCheck::Devices;
  static constexpr auto checks =
      std::to_array<TwinCheck>({{"select and compact", check_select},
                                {"threshold and tail eviction", check_threshold},
                                {"append", check_append},
                                {"decode attention", check_decode_attention},
                                {"ragged prefill attention", check_ragged_prefill},
                                {"attention over sealed parts", check_sealed_parts},
                                {"attention over codes of extreme sizes", check_extreme_codes},
                                {"received attention", check_received_attention},
                                {"prefill attention", check_prefill, cpu_only},
                                {"matrix products", check_linear, cpu_only},
                                {"packed and quantized weights", check_packed_products, cpu_only},
                                {"norms, gates and RoPE", check_layer_kernels, gpu_only},
                                {"a batch's table", check_decode_table, gpu_only},
                                {"received attention on tensor cores", check_tensor_core_scoring, gpu_only},
                                {"unpacking parts", check_unpacking, gpu_only},
                                {"merging attention", check_merging, gpu_only},
                                {"attention in a cascade", check_cascade, gpu_only},
                                {"sampling", check_sampling, gpu_only},
                                {"quantizing", check_quantizing, gpu_only},
                                {"moving rows", check_row_copies, gpu_only},
                                {"a batch's evictions", check_batch_edits, gpu_only}});
  return checks;
}

}  // namespace kvpress::ops
