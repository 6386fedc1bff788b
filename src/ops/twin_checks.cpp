#include "ops/twin_checks.hpp"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>
#include <random>

#include "core/fail.hpp"

namespace kvpress::ops {
namespace {

constexpr std::array floating_types{at::kFloat, at::kBFloat16, at::kHalf};

template <auto Op, class... Arguments>
auto tuned(const Arguments&... arguments) {
  const KernelScope scope(Kernels::tuned);
  return Op(arguments...);
}

void require_equal(const at::Tensor& got, const at::Tensor& expected, std::string_view what) {
  const auto bits = [](const at::Tensor& tensor) { return tensor.cpu().contiguous().flatten().view(at::kByte); };
  if (got.sizes() != expected.sizes() || (got.numel() > 0 && !bits(got).equal(bits(expected)))) {
    kvpress::detail::fail<Error>("{} differ from the twin's", what);
  }
}

std::vector<at::Tensor> on(at::Device device, std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.to(device, tensor.scalar_type(), false, /*copy=*/true);
  return tensors;
}

/// Heads with `room` rows and more after each, and random contents for them.
class Inputs {
 public:
  Inputs(uint64_t seed, const std::vector<int64_t>& lengths, int64_t room = 0)
      : random_(seed), generator_(at::detail::createCPUGenerator(seed)) {
    for (const int64_t length : lengths) {
      heads.push_back({rows + up_to(3), length});
      rows = heads.back().end() + room;
    }
  }

  int64_t up_to(int64_t most) { return static_cast<int64_t>(random_() % (most + 1)); }
  at::Tensor normal(at::IntArrayRef shape) { return at::randn(shape, generator_, at::kFloat); }

  at::Tensor scores(at::IntArrayRef shape, int64_t kind) {
    if (kind % 3 == 0) return normal(shape);
    if (kind % 3 == 1) return at::ones(shape);
    const at::Tensor few =
        at::tensor({-INFINITY, -1.5F, -0.0F, 0.0F, 1e-40F, 2.0F, std::nextafter(2.0F, 3.0F), INFINITY});
    return few.take(at::randint(few.size(0), shape, generator_, at::kLong));
  }

  at::Tensor plane(int64_t dim, at::ScalarType type) {
    const at::Tensor all = at::full({rows, dim}, NAN);
    for (const Segment& head : heads) all.narrow(0, head.offset, head.length).copy_(normal({head.length, dim}));
    return all.to(type);
  }

  at::Tensor positions() {
    at::Tensor all = at::zeros({rows}, at::kInt);
    for (const Segment& head : heads)
      all.narrow(0, head.offset, head.length).copy_(at::randint(1, 3, {head.length}, generator_, at::kLong).cumsum(0));
    return all;
  }

  /// With rows of 16, 4 and 2 bytes' alignment.
  std::vector<at::Tensor> planes() {
    return {plane(24, at::kBFloat16), plane(3, at::kFloat), plane(5, at::kHalf), positions()};
  }

  std::vector<Segment> heads;
  int64_t rows = 0;

 private:
  std::mt19937_64 random_;
  at::Generator generator_;
};

void require_same_rows(const std::vector<at::Tensor>& got, const std::vector<at::Tensor>& expected, Heads heads) {
  for (size_t p = 0; p < expected.size(); ++p) {
    for (const Segment& head : heads) {
      require_equal(got[p].narrow(0, head.offset, head.length), expected[p].narrow(0, head.offset, head.length),
                    "the rows");
    }
  }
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
    const std::vector<at::Tensor> planes{inputs.plane(dim, type), inputs.plane(dim, type), inputs.positions()};
    const std::vector<at::Tensor> there = on(device, planes);
    const at::Tensor both = inputs.normal({tokens, 2 * heads, dim}).to(device.is_cpu() ? at::kFloat : type);
    const auto run = [&, heads = heads, dim = dim](const auto& append, const std::vector<at::Tensor>& cache,
                                                   const at::Tensor& from) {
      append({cache[0], cache[1], cache[2], inputs.heads, {row_type(type), dim}}, from.slice(1, 0, heads),
             from.slice(1, heads), 41);
    };
    run(reference::append, planes, both);
    run(kernels.append, there, both.to(device));
    require_same_rows(there, planes, std::array{Segment{0, inputs.rows}});
  }
}

void check_attention(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  struct Case {
    int64_t dim, group, window;
    std::vector<int64_t> lengths;
  };
  const std::vector<Case> cases{{128, 4, 0, {150, 1}}, {64, 3, 40, {70, 33}}, {7, 1, 0, std::vector<int64_t>(33, 2)},
                                {256, 2, 0, {9}},      {44, 7, 0, {65}},      {96, 9, 5, {12}}};
  for (size_t i = 0; i < cases.size(); ++i) {
    const auto& [dim, group, window, lengths] = cases[i];
    const at::ScalarType type = floating_types[(i + seed) % floating_types.size()];
    const AttentionOptions options{2 / std::sqrt(dim), window};
    std::array sequences{Inputs(seed, lengths), Inputs(seed + 1, {lengths.rbegin(), lengths.rend()})};
    const int64_t query_heads = std::ssize(lengths) * group;
    const at::Tensor queries = sequences[0].normal({2, query_heads + 1, dim}).to(device.is_cpu() ? at::kFloat : type);

    const at::Tensor expected = at::empty({2, query_heads, dim});
    std::vector<AttentionSequence> batch;
    for (int64_t s = 0; s < 2; ++s) {
      Inputs& inputs = sequences[s];
      const CachedHeads cache{
          inputs.plane(dim, type), inputs.plane(dim, type), inputs.positions(), inputs.heads, {row_type(type), dim}};
      const AttentionSequence alone{cache};
      expected.narrow(0, s, 1).copy_(
          reference::attention(queries.slice(1, 1).narrow(0, s, 1).to(at::kFloat), {&alone, 1}, options));
      batch.push_back(
          {{cache.keys.to(device), cache.values.to(device), cache.positions.to(device), cache.heads, cache.format}});
    }
    const at::Tensor got = kernels.attention(queries.to(device).slice(1, 1), batch, options);
    const double rounding = got.scalar_type() == at::kFloat ? 0 : got.scalar_type() == at::kHalf ? 0x1p-11 : 0x1p-8;
    if (!at::allclose(got.to(at::kCPU, at::kFloat), expected, 1e-5 + rounding, 1e-5)) {
      kvpress::detail::fail<Error>("attention differs from the twin's for {} at dim {} and group {}",
                                   c10::toString(type), dim, group);
    }
  }
}

/// With bfloat16 operands, the kernels may round the other side to bfloat16 too.
void require_near_twin(const std::function<at::Tensor()>& compute, bool may_round, std::string_view what) {
  const auto under = [&](Kernels kernels) {
    const KernelScope scope(kernels);
    return compute();
  };
  const at::Tensor expected = under(Kernels::reference);
  const auto error = ((under(Kernels::tuned) - expected).norm() / expected.norm()).item<double>();
  if (!(error < (may_round ? 0x1p-7 : 1e-5))) kvpress::detail::fail<Error>("{} is off by a relative {}", what, error);
}

void check_prefill(const DeviceOps& /*kernels*/, at::Device /*device*/, uint64_t seed) {
  for (const RowType type : {RowType::float32, RowType::bfloat16, RowType::float16, RowType::int8, RowType::int4}) {
    Inputs inputs(seed + static_cast<uint64_t>(type), {41, 700});
    const RowFormat format{type, std::array<int64_t, 4>{64, 128, 50, 7}[inputs.up_to(3)]};
    const auto rows = [&] { return ops::encode_rows(inputs.plane(format.dim, at::kFloat), format); };
    const CachedHeads cache{rows(), rows(), inputs.positions(), inputs.heads, format};
    const at::Tensor queries = inputs.normal({42, 2 * (1 + inputs.up_to(6)), format.dim});
    const AttentionOptions options{1 / std::sqrt(format.dim), 150 * inputs.up_to(1)};
    const std::array<AttentionSequence, 2> batch{{{cache, 41}, {cache, 1}}};
    require_near_twin([&] { return attention(queries, batch, options); }, type == RowType::bfloat16, "attention");
    require_near_twin([&] { return received_attention(queries, 50, cache, options); }, type == RowType::bfloat16,
                      "received attention");
  }
}

void check_linear(const DeviceOps& /*kernels*/, at::Device /*device*/, uint64_t seed) {
  Inputs inputs(seed, {});
  for (const at::ScalarType type : floating_types) {
    for (const int64_t tokens : {1, 7, 16, 17, 50}) {
      const int64_t in = std::array<int64_t, 4>{96, 70, 3, 3000}[inputs.up_to(3)];
      const int64_t out = 1 + inputs.up_to(200);
      const auto weight = [&] { return (inputs.normal({out, in}) / std::sqrt(in)).to(type); };
      const std::array<Projection, 2> pair{{{weight(), inputs.normal({out})}, {weight()}}};
      const at::Tensor input = inputs.normal({tokens, in});
      const auto all_three = [&] {
        const at::Tensor sum =
            gated_linear(input, pair[0], pair[1], tokens % 2 == 0 ? Activation::silu : Activation::gelu_tanh);
        add_linear(sum, input, pair[0]);
        return at::cat({sum, linear(input, pair)}, 1);
      };
      require_near_twin(all_three, type == at::kBFloat16, "a matrix product");
    }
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
          }};
}

std::span<const TwinCheck> twin_checks() {
  static constexpr std::array<TwinCheck, 6> checks{{{"select and compact", check_select},
                                                    {"threshold and tail eviction", check_threshold},
                                                    {"append", check_append},
                                                    {"decode attention", check_attention},
                                                    {"prefill attention", check_prefill, true},
                                                    {"matrix products", check_linear, true}}};
  return checks;
}

}  // namespace kvpress::ops
