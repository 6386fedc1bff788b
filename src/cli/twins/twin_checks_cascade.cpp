#include "cli/twins/twin_parts.hpp"
#include "ops/gpu_ops.hpp"
#include "ops/tensor_cores.hpp"

namespace kvpress::ops {
namespace {

at::ScalarType some_16_bit_type(uint64_t seed) { return seed % 2 == 0 ? at::kBFloat16 : at::kHalf; }

/// Two roundings to a type may fall to different sides.
void require_near(const at::Tensor& got, const at::Tensor& expected, std::string_view what) {
  require_near_rows(got, expected, allowed_row_error(got.scalar_type()) / 2,
                    fmt::format("{} in {} are", what, c10::toString(got.scalar_type())));
}

}  // namespace

void check_unpacking(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  using enum RowType;
  const std::vector<PartCase> cases{{int8, {70, 1}, true, int4}, {int3, {2, 9}, false, int2}, {int4, {5, 3}},
                                    {int8, {1, 2}, true},        {float32, {3, 3}},           {bfloat16, {2, 4}, true}};
  constexpr std::array<std::array<int64_t, 2>, 3> dims{{{128, 7}, {44, 256}, {24, 96}}};
  for (const int64_t dim : dims[seed % dims.size()]) {
    const at::ScalarType type = some_16_bit_type(++seed);
    const int64_t padded = in_whole_words(dim);
    const int64_t width = padded + (dim != 96 ? word_channels : 0);
    RandomParts parts;
    for (const PartCase& wanted : cases) parts.add(wanted, dim, ++seed);
    parts.all[0].bias[parts.all[0].heads[0].offset + 1] = -3e38;
    const auto unpacked = [&](const std::vector<CachedHeads>& all, const auto& unpack) {
      std::vector<HeadRows> heads;
      int64_t rows = 0;
      for (const CachedHeads& part : all) {
        for (const int64_t h : {1, 0}) rows += heads.emplace_back(HeadRows{&part, h, part.heads[h]}).rows.length;
      }
      const auto plane = [&] { return at::full({rows, width}, NAN, all[0].keys.options().dtype(type)); };
      const UnpackedRows target{plane(), plane(), 0.7F};
      unpack(heads, target);
      return at::stack({target.keys, target.values}).cpu();
    };
    const at::Tensor expected = unpacked(parts.all, reference::unpack_heads);
    const at::Tensor got = unpacked(on(device, parts.all), kernels.gpu_only->unpack_heads);
    require_near(got.slice(2, 0, dim), expected.slice(2, 0, dim), "the unpacked rows");
    require_equal(got.slice(2, dim, padded), expected.slice(2, dim, padded), "the channels beyond the dim");
    const auto biases = [&](const at::Tensor& rows) { return rows.slice(2, padded).to(at::kDouble).sum(2); };
    if (!at::allclose(biases(got), biases(expected), 1e-6, 1e-7))
      fail<Error>("the unpacked biases differ from the twin's for {}", c10::toString(type));
  }
}

void check_merging(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  constexpr int64_t heads = 2;
  constexpr int64_t tokens = 5;
  constexpr int64_t group = 3;
  Inputs inputs(seed, {});
  for (const auto& [dim, splits] : {std::pair<int64_t, int64_t>{128, 5}, {44, 1}, {7, 0}}) {
    const at::ScalarType type = some_16_bit_type(++seed);
    PartialAttention partial{inputs.normal({heads, tokens, group, in_whole_words(dim)}).to(type),
                             90 + 2 * inputs.normal({group, heads, tokens})};
    if (splits > 0) {
      partial.shared = inputs.normal({splits, heads, tokens, group, in_whole_words(dim) + word_channels}).to(type);
      partial.shared_log_sums = 90 + 2 * inputs.normal({splits, heads, tokens, group});
      partial.shared_lengths = at::ones({splits, heads}, at::kInt);
      partial.shared[-1][0] = NAN;
      partial.shared_log_sums[-1][0] = INFINITY;
      partial.shared_lengths[-1][0] = 0;
    }
    const at::Tensor expected = at::empty({tokens, heads * group, dim}, dim == 44 ? at::kFloat : type);
    reference::merge_attention(partial, expected);
    for (at::Tensor* const tensor :
         {&partial.own, &partial.own_log_sums, &partial.shared, &partial.shared_log_sums, &partial.shared_lengths})
      *tensor = on(device, *tensor);
    const at::Tensor got = at::full_like(expected, NAN).to(device);
    kernels.gpu_only->merge_attention(partial, got);
    require_near(got, expected, "the merged results");
  }
}

/// Those two around ATen's fused attention: shared and split parts, biases, and the widest heads.
void check_cascade(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  if (!device.is_cuda()) return;  // The emulator alone has no fused attention.
  using enum RowType;
  struct Case {
    int64_t dim, group;
    std::vector<PartCase> sealed;  ///< The first sequence lacks the last, if there are several.
    std::vector<int64_t> tokens;
    int64_t earlier_in_open = 0;
  };
  const std::vector<Case> cases{
      {128, 4, {{int8, {90, 0}, true, int4}, {bfloat16, {1, 1}, true}, {int4, {7, 30}}}, {9, 2, 21}},
      {64, 3, {{bfloat16, {2300, 700}}}, {8, 8}},
      {16, 2, {}, {16}, /*earlier_in_open=*/2200},
      {256, 2, {{int4, {40, 0}, true, int4}, {bfloat16, {3, 5}, true}}, {5, 37}},
      {20, 1, {{float32, {9, 33}, true}}, {16}}};
  for (const auto& [dim, group, sealed_cases, tokens, earlier_in_open] : cases) {
    RandomParts sealed;
    for (const PartCase& wanted : sealed_cases) sealed.add(wanted, dim, ++seed);
    RandomParts open;
    for (const int64_t count : tokens)
      place_after(open.add({bfloat16, {count + earlier_in_open, count + 3}}, dim, ++seed), count, sealed.all);
    const auto batch = [&tokens = tokens](const std::vector<CachedHeads>& own, std::span<const CachedHeads> parts) {
      std::vector<AttentionSequence> sequences;
      for (size_t s = 0; s < own.size(); ++s)
        sequences.push_back({own[s], tokens[s], parts.first(parts.size() - (s == 0 && parts.size() > 1 ? 1 : 0))});
      return sequences;
    };
    const at::Tensor queries =
        open.inputs[0].normal({std::reduce(tokens.begin(), tokens.end()), 2 * group, dim}).to(at::kBFloat16);
    const AttentionOptions options{2 / std::sqrt(dim)};
    const at::Tensor expected = reference::attention(queries.to(at::kFloat), batch(open.all, sealed.all), options);
    const at::Tensor got =
        kernels.attention(queries.to(device), batch(on(device, open.all), on(device, sealed.all)), options);
    require_near_rows(got, expected, allowed_row_error(at::kBFloat16), "attention in a cascade is");
  }
}

}  // namespace kvpress::ops
