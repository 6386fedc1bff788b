#include "cli/twins/twin_parts.hpp"
#include "core/activation_type.hpp"

namespace kvpress::ops {
namespace {

using kvpress::detail::activation_type;

void check_calibrated_on_cpu(uint64_t seed) {
  constexpr std::array types{RowType::int8, RowType::int4, RowType::int3, RowType::int2};
  for (size_t i = 0; i < types.size(); ++i) {
    Inputs sealed_inputs(seed + i, {300, 0, 41});
    Inputs open_inputs(seed + i, {9, 9, 12});
    const int64_t dim = std::array<int64_t, 4>{64, 128, 24, 7}[sealed_inputs.up_to(3)];
    const PartCase wanted{
        .type = types[i], .biased = i % 2 == 0, .calibrated_values = types[(seed + i) % types.size()]};
    const std::array sealed{random_part(sealed_inputs, wanted, dim)};
    CachedHeads open = open_inputs.cache(dim, at::kFloat);
    place_after(open, 9, sealed);
    const at::Tensor queries = open_inputs.normal({10, 3 * (1 + open_inputs.up_to(4)), dim});
    const std::array<AttentionSequence, 2> batch{{{open, 9, sealed}, {open, 1, sealed}}};
    require_near_twin([&] { return attention(queries, batch, {1 / std::sqrt(dim)}); }, false,
                      "attention over a calibrated part");
  }
}

/// With `in_16_bits`, the queries have the cache's 16-bit type, which a GPU's kernel multiplies on tensor cores.
void check_received(const DeviceOps& kernels, at::Device device, uint64_t seed, bool in_16_bits) {
  struct Case {
    int64_t dim, group, tokens, first_position, window;
    std::vector<int64_t> lengths;
  };
  // In the second, the first queries see nothing.
  const std::vector<Case> cases{{128, 2, 70, 150, 0, {0, 330, 1, 64, 0}},
                                {44, 3, 131, 0, 30, {140, 70}},
                                {7, 1, 1, 9, 0, std::vector<int64_t>(66, 3)},
                                {200, 1, 9, 90, 0, {70}}};
  for (const auto& [dim, group, tokens, first_position, window, lengths] : cases) {
    const at::ScalarType type = floating_types[in_16_bits ? 1 + ++seed % 2 : ++seed % floating_types.size()];
    Inputs inputs(seed, lengths);
    const CachedHeads cache = inputs.cache(dim, type);
    const at::Tensor queries = inputs.normal({tokens, std::ssize(lengths) * group + 1, dim}).to(type);
    const AttentionOptions options{2 / std::sqrt(dim), window};
    for (const Gather gather : {Gather::sum, Gather::peak}) {
      const at::Tensor expected =
          reference::received_attention(queries.slice(1, 1), first_position, cache, options, gather);
      const at::Tensor got = kernels.received_attention(queries.to(device, in_16_bits ? type : at::kFloat).slice(1, 1),
                                                        first_position, on(device, cache), options, gather);
      // Rounding the scaled queries to bfloat16, as some CPUs do, moves a weight by up to about 3%.
      const bool may_round = device.is_cpu() && !in_16_bits && type == at::kBFloat16;
      if (!at::allclose(got.cpu(), expected, may_round ? 0x1p-4 : 1e-4, 1e-7)) {
        fail<Error>("received attention differs from the twin's for {} at dim {}", c10::toString(type), dim);
      }
    }
  }
}

}  // namespace

void check_decode_attention(const DeviceOps& kernels, at::Device device, uint64_t seed) {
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
      const CachedHeads cache = sequences[s].cache(dim, type);
      const AttentionSequence alone{cache};
      expected.narrow(0, s, 1).copy_(
          reference::attention(queries.slice(1, 1).narrow(0, s, 1).to(at::kFloat), {&alone, 1}, options));
      batch.push_back({on(device, cache)});
    }
    const at::Tensor got = kernels.attention(queries.to(device).slice(1, 1), batch, options);
    const double rounding = got.scalar_type() == at::kFloat ? 0 : got.scalar_type() == at::kHalf ? 0x1p-11 : 0x1p-8;
    if (!at::allclose(got.to(at::kCPU, at::kFloat), expected, 1e-5 + rounding, 1e-5)) {
      fail<Error>("attention differs from the twin's for {} at dim {} and group {}", c10::toString(type), dim, group);
    }
  }
}

/// Several tokens over heads of unequal length, by each route that a GPU has for them.
void check_ragged_prefill(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  struct Case {
    at::ScalarType type;
    int64_t dim, group, tokens;
    std::vector<int64_t> lengths;
    int64_t window = 0;
    bool consecutive = false;
  };
  const std::vector<Case> cases{
      {.type = at::kBFloat16, .dim = 128, .group = 4, .tokens = 17, .lengths = {270, 17, 60}},
      {.type = at::kBFloat16,
       .dim = 64,
       .group = 3,
       .tokens = 20,
       .lengths = {90, 25},
       .window = 12,
       .consecutive = true},
      {.type = at::kHalf, .dim = 96, .group = 1, .tokens = 16, .lengths = {16, 140}},
      {.type = at::kHalf, .dim = 32, .group = 2, .tokens = 18, .lengths = {150, 40}, .window = 100},
      {.type = at::kBFloat16, .dim = 44, .group = 9, .tokens = 3, .lengths = {3, 130}},
      {.type = at::kFloat, .dim = 64, .group = 2, .tokens = 19, .lengths = {19, 19}},
      {.type = at::kFloat, .dim = 8, .group = 1, .tokens = 2, .lengths = std::vector<int64_t>(33, 3)}};
  for (const auto& [type, dim, group, tokens, lengths, window, consecutive] : cases) {
    Inputs inputs(seed++, lengths);
    CachedHeads cache = inputs.cache(dim, type);
    if (consecutive) cache.positions = at::arange(inputs.rows, at::kInt);
    cache.consecutive = consecutive;
    const at::Tensor queries = inputs.normal({1 + tokens, std::ssize(lengths) * group + 1, dim}).to(type);
    const AttentionOptions options{2 / std::sqrt(dim), window};
    // Behind a sequence that decodes, so that its rows start at an offset.
    const auto batch = [tokens = tokens](const CachedHeads& heads) {
      return std::array<AttentionSequence, 2>{{{heads, 1}, {heads, tokens}}};
    };
    const at::Tensor expected = reference::attention(queries.to(at::kFloat).slice(1, 1), batch(cache), options);
    const at::Tensor got = kernels.attention(queries.to(device, activation_type(type, device)).slice(1, 1),
                                             batch(on(device, cache)), options);
    require_near_rows(got, expected, allowed_row_error(type),
                      fmt::format("attention of {} tokens in {} is", tokens, c10::toString(type)));
  }
}

/// Tables of parts with their own types and biases, in batches that mix them, by each route that a GPU has.
void check_sealed_parts(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  using enum RowType;
  struct Case {
    at::ScalarType type;  ///< Of the queries, and the coarsest that a kernel may round to
    int64_t dim, group, tokens;
    PartCase open;
    std::vector<PartCase> sealed;
    int64_t window = 0;
  };
  std::vector<Case> cases{
      {at::kFloat,
       44,
       3,
       1,
       {float32, {5, 1}, true},
       {{bfloat16, {150, 0}, true}, {float16, {0, 0}}, {float16, {3, 70}}}},
      {at::kFloat, 128, 2, 2, {float32, {2, 9}}, {{float32, {90, 4}}, {float32, {6, 2}, true}}, /*window=*/50},
      {at::kFloat, 7, 1, 1, {float32, std::vector<int64_t>(20, 2)}, {{bfloat16, std::vector<int64_t>(20, 3)}}},
      {at::kBFloat16, 64, 2, 17, {bfloat16, {17, 30}}, {{bfloat16, {140, 0}}, {bfloat16, {0, 0}}, {float16, {1, 20}}}},
      {at::kHalf, 16, 1, 16, {float16, {16}}, {{float16, {70}, true}}},
      {at::kHalf, 8, 2, 26, {float16, {28}}, {{float16, {12}}}, /*window=*/9}};
  for (const int64_t tokens : {1, 16}) {
    cases.push_back({at::kBFloat16, 64, 2, tokens, {bfloat16, {16, 20}}, {{int4, {40, 9}}, {int8, {0, 30}}}});
    cases.push_back(
        {at::kHalf, 24, 2, tokens, {float16, {16, 20}}, {{int4, {40, 9}, false, int2}, {int8, {0, 30}, false, int3}}});
  }
  // Every width as keys and as values, with and without a bias, in float32, where a wrong code cannot hide.
  constexpr std::array widths{int8, int4, int3, int2};
  for (size_t i = 0; i < widths.size(); ++i) {
    const int64_t dim = std::array<int64_t, 4>{128, 96, 7, 256}[(seed + i) % 4];
    cases.push_back({at::kFloat,
                     dim,
                     5,
                     1,
                     {float32, {2, 3}},
                     {{widths[i], {150, 1}, true, widths[(i + 1) % 4]}, {widths[i], {0, 33}, false, widths[i]}},
                     /*window=*/i == 1 ? 90 : 0});
  }
  for (const auto& [type, dim, group, tokens, open_case, sealed_cases, window] : cases) {
    RandomParts sealed;
    for (const PartCase& part : sealed_cases) sealed.add(part, dim, seed++);
    Inputs open_inputs(seed++, open_case.lengths);
    CachedHeads open = random_part(open_inputs, open_case, dim);
    place_after(open, tokens, sealed.all);
    const at::Tensor queries = sealed.inputs[0].normal({2 + tokens, std::ssize(open.heads) * group + 1, dim}).to(type);
    const AttentionOptions options{2 / std::sqrt(dim), window};
    // Between a sequence with no sealed part and one that shares the first.
    const auto batch = [tokens = tokens](const CachedHeads& own, std::span<const CachedHeads> parts) {
      return std::array<AttentionSequence, 3>{{{own, 1}, {own, tokens, parts}, {own, 1, parts.first(1)}}};
    };
    const at::Tensor expected =
        reference::attention(queries.to(at::kFloat).slice(1, 1), batch(open, sealed.all), options);
    const at::Tensor got = kernels.attention(queries.to(device, activation_type(type, device)).slice(1, 1),
                                             batch(on(device, open), on(device, sealed.all)), options);
    require_near_rows(got, expected, allowed_row_error(type),
                      fmt::format("attention of {} tokens over sealed parts in {} is", tokens, c10::toString(type)));
  }
}

/// Long quantized heads, with queries, values and biases far beyond the range of the 16-bit types of tensor cores.
void check_extreme_codes(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  using enum RowType;
  struct Case {
    int64_t dim;
    RowType keys, values;
    double query_size;        ///< The keys have its inverse.
    double least_value_size;  ///< Rows have sizes of up to 2^20 times it.
    double early_bias;        ///< Of the first half of the entries
  };
  // Float16 holds none of these sizes. The heads are long enough for a kernel to fill its buffers several times.
  const std::vector<Case> cases{
      {64, int8, int4, 1e12, 1e-15, 0}, {128, int4, int8, 1e-12, 1e12, -1e30}, {32, int3, int2, 1, 1e-3, -3}};
  constexpr int64_t entries = 1300;
  for (const auto& [dim, keys, values, query_size, least_value_size, early_bias] : cases) {
    Inputs inputs(seed++, {entries});
    Inputs open_inputs(seed, {1});
    std::array sealed{random_part(inputs, {keys, {}, /*biased=*/true, values}, dim)};
    CachedHeads& part = sealed[0];
    const at::Tensor sizes = inputs.normal({inputs.rows, 1}).mul(5).add(10).clamp(0, 20).exp2() * least_value_size;
    sizes.slice(0, 0, std::nullopt, 7).zero_();
    part.keys = ops::encode_rows(inputs.normal({inputs.rows, dim}) / query_size, part.format);
    part.values = ops::encode_rows(inputs.normal({inputs.rows, dim}) * sizes, *part.value_format);
    part.calibration.select(1, key_centre).zero_();
    part.calibration.select(1, value_centre).zero_();
    part.bias.narrow(0, 0, entries / 2).add_(early_bias);
    CachedHeads open = open_inputs.cache(dim, at::kFloat);
    open.keys.zero_();
    open.values.zero_();
    place_after(open, 1, sealed);

    const at::Tensor queries = inputs.normal({1, 4, dim}) * query_size;
    const AttentionOptions options{2 / std::sqrt(dim)};
    const at::Tensor expected = reference::attention(queries, std::array{AttentionSequence{open, 1, sealed}}, options);
    const std::array there{on(device, part)};
    const at::Tensor got =
        kernels.attention(queries.to(device), std::array{AttentionSequence{on(device, open), 1, there}}, options);
    require_near_rows(got / least_value_size, expected / least_value_size, allowed_row_error(at::kFloat),
                      "attention over codes of extreme sizes is");
  }
}

void check_received_attention(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  check_received(kernels, device, seed, /*in_16_bits=*/false);
}

void check_tensor_core_scoring(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  check_received(kernels, device, seed, /*in_16_bits=*/true);
}

/// The CPU's kernels, in every row format.
void check_prefill(const DeviceOps& /*kernels*/, at::Device /*device*/, uint64_t seed) {
  for (const RowType type : {RowType::float32, RowType::bfloat16, RowType::float16}) {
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
  check_calibrated_on_cpu(seed);
}

}  // namespace kvpress::ops
