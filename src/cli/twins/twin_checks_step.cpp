#include <deque>

#include "cli/twins/twin_inputs.hpp"
#include "ops/calibration.hpp"
#include "ops/gpu_ops.hpp"

// The comparisons for GpuOps, which `kernels` must have.
namespace kvpress::ops {
namespace {

detail::HeadTransform transform_on(at::Device device, detail::HeadTransform transform) {
  for (at::Tensor* const tensor : {&transform.query_norm, &transform.key_norm, &transform.cos, &transform.sin})
    *tensor = on(device, *tensor);
  return transform;
}

/// Within two roundings to the tensors' type, of the largest number in each row. NaN equals NaN.
void require_close(const at::Tensor& got, const at::Tensor& expected, std::string_view what) {
  const at::ScalarType type = got.scalar_type();
  const double allowed = type == at::kFloat ? 1e-5 : (type == at::kHalf ? 0x1p-9 : 0x1p-6);
  const at::Tensor wanted = expected.to(at::kFloat);
  const at::Tensor size = wanted.abs().amax(-1, true).nan_to_num(1).clamp_min(1e-30);
  if (!at::allclose(got.to(at::kCPU, at::kFloat) / size, wanted / size, 0, allowed, /*equal_nan=*/true))
    fail<Error>("{} differ from the twin's for {}", what, c10::toString(type));
}

detail::HeadTransform random_transform(Inputs& inputs, int64_t tokens, int64_t dim, int64_t pairs, bool norms) {
  const at::Tensor radians = 3 * inputs.normal({tokens, pairs});
  return {.query_norm = norms ? inputs.normal({dim}) : at::Tensor(),
          .key_norm = norms ? inputs.normal({dim}) : at::Tensor(),
          .epsilon = 1e-2,
          .cos = radians.cos(),
          .sin = radians.sin()};
}

void check_norm_and_gate(const GpuOps& gpu, at::Device device, Inputs& inputs, at::ScalarType type, int64_t width) {
  const at::Tensor input = (3 * inputs.normal({2, width})).to(type);
  const at::Tensor weight = inputs.normal({width});
  const at::Tensor sum = inputs.normal({2, width}).to(type);
  const at::Tensor got = on(device, sum);
  gpu.rms_norm(on(device, input), on(device, weight), 0.5, got, /*accumulate=*/true);
  detail::add_rms_norm(sum, input, weight, 0.5);
  require_close(got, sum, "the added norms");
  gpu.rms_norm(on(device, input), on(device, weight), 0.5, got, /*accumulate=*/false);
  require_close(got, detail::rms_norm(input, weight, 0.5), "the norms");

  const at::Tensor both = on(device, at::cat({input, sum}, 1));
  gpu.gate(both, Activation::silu, got);
  require_close(got, at::silu(input) * sum, "the SiLU gates");
  gpu.gate(both, Activation::gelu_tanh, got);
  require_close(got, at::gelu(input, "tanh") * sum, "the GELU gates");
}

/// One sequence's cache in one layer, on the CPU for the twins, and a copy of it for the kernels.
struct TwinCaches {
  TwinCaches(Inputs& inputs, at::ScalarType type, int64_t dim, at::Device device) : here(inputs.cache(dim, type)) {
    here.bias = inputs.plane(1, at::kFloat).flatten();
    there = on(device, here);
  }

  CachedHeads here;
  CachedHeads there;
};

Draw random_draw(Inputs& inputs, std::span<const TokenId> penalised) {
  Draw draw{.temperature = std::array{0.0, 0.05, 0.7, 0.7, 3.0}[inputs.up_to(4)],
            .top_p = std::array{1.0, 1.0, 0.9, 1e-9}[inputs.up_to(3)],
            .top_k = std::array<int64_t, 5>{0, 0, 1, 20, int64_t{1} << 40}[inputs.up_to(4)],
            .penalty = 1.75,
            .point = static_cast<double>(inputs.up_to(999'999)) / 1e6};
  if (inputs.up_to(1) == 0) draw.penalised = penalised;
  return draw;
}

/// The kernel's weights are float32, so a point right at the border of two tokens may fall to either.
bool may_choose(TokenId token, const at::Tensor& logits, Draw draw) {
  const double point = draw.point;
  return std::ranges::any_of(std::array{0.0, -1e-6, 1e-6}, [&](double shift) {
    draw.point = std::max(0.0, point + shift);
    return token == reference::choose(std::span(logits.const_data_ptr<float>(), logits.numel()), draw);
  });
}

}  // namespace

void check_layer_kernels(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  const KernelScope twins(Kernels::reference);
  Inputs inputs(seed, {});
  for (const auto& [width, dim, pairs] : {std::array<int64_t, 3>{2560, 128, 64}, {21, 7, 2}, {64, 80, 0}}) {
    const at::ScalarType type = floating_types[seed++ % floating_types.size()];
    check_norm_and_gate(*kernels.gpu_only, device, inputs, type, width);

    const at::Tensor heads = inputs.normal({3, 8, dim}).to(type);
    const at::Tensor got = on(device, heads);
    const detail::HeadTransform transform = random_transform(inputs, 3, dim, pairs, dim != 7);
    kernels.gpu_only->prepare_heads(got.slice(1, 0, 5), got.slice(1, 5, 7), transform_on(device, transform));
    detail::prepare_heads(heads.slice(1, 0, 5), heads.slice(1, 5, 7), transform);
    require_close(got, heads, "the rotated heads");
  }
}

void check_decode_table(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  constexpr int64_t sequences = 2;
  constexpr int64_t rows = 3;
  constexpr int64_t heads = 2;
  constexpr int64_t group = 3;
  constexpr int64_t position = 400;
  const std::array<int64_t, 2> windows{0, 300};
  const KernelScope twins(Kernels::reference);
  const at::ScalarType type = floating_types[seed % floating_types.size()];
  const int64_t dim = 48;

  std::deque<Inputs> inputs;
  std::deque<TwinCaches> tails;
  std::deque<TwinCaches> sealed;
  std::deque<PartList> lists;
  const std::unique_ptr<DecodeTable> table = kernels.gpu_only->decode_table();
  table->start({.device = device, .layers = std::ssize(windows), .heads = heads, .group = group, .dim = dim});
  for (const int64_t window : windows) {
    std::vector<DecodingSequence> batch;
    for (int64_t s = 0; s < sequences; ++s) {
      tails.emplace_back(inputs.emplace_back(++seed, std::vector<int64_t>{70 * s, 3}, 1), type, dim, device);
      sealed.emplace_back(inputs.emplace_back(++seed, std::vector<int64_t>{0, 130}), at::kHalf, dim, device);
      lists.push_back(kernels.gpu_only->list_parts({&sealed.back().there, 1}));
      batch.push_back({tails.back().there, &lists.back(), {&tails.back().there.bias, 1}, position});
    }
    table->add_layer(batch, window);
  }
  table->upload();

  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    const at::Tensor all = inputs[0].normal({rows, heads * (group + 2), dim}).to(type);
    const std::vector<at::Tensor> here = all.split_with_sizes({heads * group, heads, heads}, 1);
    const std::vector<at::Tensor> there = on(device, all).split_with_sizes({heads * group, heads, heads}, 1);
    const detail::HeadTransform transform = random_transform(inputs[0], rows, dim, 16, layer == 0);
    const at::Tensor output = at::empty(there[0].sizes(), there[0].options());
    table->append(layer, there[0], there[1], there[2], transform_on(device, transform));
    table->attend(layer, there[0], 0.2, output);
    require_close(output[sequences], at::zeros({heads * group, dim}), "the spare rows");

    detail::prepare_heads(here[0], here[1], transform);
    for (int64_t s = 0; s < sequences; ++s) {
      TwinCaches& tail = tails[layer * sequences + s];
      reference::append(tail.here, here[1].narrow(0, s, 1), here[2].narrow(0, s, 1), position);
      for (Segment& head : inputs[2 * (layer * sequences + s)].heads) tail.here.bias[head.offset + head.length++] = 0;
      require_close(tail.there.keys, tail.here.keys, "the appended keys");
      require_equal(tail.there.positions, tail.here.positions, "the appended positions");
      require_equal(tail.there.bias, tail.here.bias, "the appended columns");
      const AttentionSequence alone{tail.here, 1, {&sealed[layer * sequences + s].here, 1}};
      require_close(output.narrow(0, s, 1),
                    reference::attention(here[0].narrow(0, s, 1).to(at::kFloat), {&alone, 1}, {0.2, windows[layer]}),
                    "the attention's results");
    }
  }
}

void check_sampling(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  constexpr int64_t sequences = 10;
  Inputs inputs(seed, {});
  for (const int64_t vocabulary : {9001, 3}) {
    // In bfloat16, many logits are equal.
    const at::Tensor logits = (3 * inputs.normal({sequences, vocabulary})).to(at::kBFloat16).to(at::kFloat);
    logits[1].fill_(-2);
    logits[2][vocabulary - 1] = std::array{NAN, INFINITY, -INFINITY}[seed % 3];
    std::vector<std::vector<TokenId>> penalised;
    std::vector<Draw> draws;
    penalised.reserve(sequences);
    for (int64_t s = 0; s < sequences; ++s) {
      const at::Tensor likeliest = std::get<1>(logits[s].topk((vocabulary + 29) / 30));
      const auto* const first = likeliest.const_data_ptr<int64_t>();
      draws.push_back(random_draw(inputs, penalised.emplace_back(first, first + likeliest.size(0))));
    }
    draws[0].forced = 2;
    const at::Tensor choices = kernels.gpu_only->sample(on(device, logits), draws).cpu();
    for (int64_t s = 0; s < sequences; ++s) {
      const auto token = choices[s][0].item<TokenId>();
      const auto logprob = choices[s][1].item<double>();
      const bool agrees = s == 2 ? std::isnan(logprob)
                                 : may_choose(token, logits[s], draws[s]) &&
                                       std::abs(logprob - logits[s].log_softmax(0)[token].item<double>()) < 1e-5;
      if (agrees) continue;
      fail<Error>("sampling differs from the twin's at temperature {}, top-k {} and top-p {}", draws[s].temperature,
                  draws[s].top_k, draws[s].top_p);
    }
  }
}

void check_quantizing(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  const KernelScope twins(Kernels::reference);
  const std::vector<int64_t> lengths{37, 0, 1, 12};
  const std::array<Segment, 4> from{{{2, 35}, {37, 0}, {37, 1}, {38, 12}}};
  const std::array<Segment, 4> places{{{0, 35}, {40, 0}, {41, 1}, {45, 12}}};
  Inputs inputs(seed, {});
  for (const RowType coded : {RowType::int8, RowType::int4, RowType::int3, RowType::int2}) {
    const RowFormat format{coded, std::array<int64_t, 4>{128, 24, 7, 256}[++seed % 4]};
    const at::Tensor vectors = (inputs.normal({50, format.dim}) + 4 * inputs.normal({format.dim}))
                                   .to(floating_types[seed % floating_types.size()]);
    const at::Tensor there = on(device, vectors);
    const at::Tensor moments = kernels.gpu_only->channel_moments(there, lengths);
    const std::vector<at::Tensor> heads = vectors.to(at::kFloat).split_with_sizes(lengths);
    for (int64_t h = 0; h < std::ssize(heads); ++h) {
      const at::Tensor centre = moments[h][0].cpu().to(at::kBFloat16);
      require_close(moments[h][0], heads[h].mean(0).nan_to_num(0), "the channels' means");
      require_close(moments[h][1], (heads[h] - centre).square().mean(0).sqrt().nan_to_num(0), "the channels' spreads");
    }

    const at::Tensor calibration = calibrate_packed(vectors, vectors, lengths, inputs.normal({4, format.dim}).exp());
    for (const bool are_keys : {true, false}) {
      const at::Tensor expected = at::zeros({60, format.bytes()}, at::kByte);
      const at::Tensor written = on(device, expected);
      kernels.gpu_only->encode_heads({there, from, on(device, calibration), are_keys, format}, written, places);
      encode_heads({vectors, from, calibration, are_keys, format}, expected, places);
      const at::Tensor got = written.cpu();
      // The transform adds in another order, which may tip a number that lies between two levels.
      const auto share_of_other_bytes = (got != expected).to(at::kFloat).mean().item<double>();
      const at::Tensor wanted = reference::decode_calibrated(expected, format);
      const auto error = ((reference::decode_calibrated(got, format) - wanted).norm() / wanted.norm()).item<double>();
      if (share_of_other_bytes < 0.005 && error < 0.05) continue;
      fail<Error>("{}-bit rows of dim {} differ from the twin's", format.bits(), format.dim);
    }
  }
}

void check_row_copies(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  const KernelScope twins(Kernels::reference);
  std::vector<int64_t> lengths(40, 2);
  lengths[0] = 0;
  lengths[1] = 1700;
  Inputs inputs(seed, lengths);
  const std::vector<at::Tensor> planes = inputs.planes();
  const auto copied_by = [&](const auto& copy, at::Device where) {
    const std::vector<at::Tensor> sources = on(where, planes);
    std::vector<at::Tensor> targets(planes.size());
    std::vector<RowCopy> copies;
    for (size_t p = 0; p < planes.size(); ++p) {
      targets[p] = at::zeros_like(sources[p]);
      for (const Segment& head : inputs.heads)
        copies.push_back({&sources[p], head, &targets[p], inputs.rows - head.end()});
    }
    copy(copies);
    return targets;
  };
  require_same_rows(copied_by(kernels.gpu_only->copy_rows, device), copied_by(copy_rows, at::kCPU),
                    std::array{Segment{0, inputs.rows}});
}

void check_batch_edits(const DeviceOps& kernels, at::Device device, uint64_t seed) {
  struct Side {
    std::deque<std::vector<at::Tensor>> planes;
    std::vector<ColumnRows> tails;
    std::vector<ScoredSequence> scored;
    std::vector<JudgedTail> judged;
  };
  std::array<Side, 2> sides;
  const std::array<at::Device, 2> devices{at::kCPU, device};
  std::deque<Inputs> inputs;
  for (const int64_t tail : {1, 400, 9}) {
    Inputs& frozen = inputs.emplace_back(++seed, std::vector<int64_t>{0, tail, 5});
    Inputs& own = inputs.emplace_back(++seed, std::vector<int64_t>{tail, tail + 300, tail + 1});
    std::vector<at::Tensor> planes = own.planes();
    planes.resize(tail == 9 ? 2 : planes.size());
    planes.push_back(own.scores({own.rows}, 2));
    const at::Tensor frozen_scores = frozen.scores({frozen.rows}, 2);
    for (size_t i = 0; i < sides.size(); ++i) {
      const std::vector<at::Tensor>& copies = sides[i].planes.emplace_back(on(devices[i], planes));
      sides[i].tails.push_back({copies.back(), own.heads});
      sides[i].scored.push_back({{on(devices[i], frozen_scores), frozen.heads}, sides[i].tails.back()});
      sides[i].judged.push_back({copies, own.heads, tail, tail == 1 ? 1.0F : 0.0F});
    }
  }
  const auto& [here, there] = sides;
  const GpuOps& gpu = *kernels.gpu_only;
  const at::Tensor scores = at::tensor({0.5F, 1.0F, -1.5F, -1.0F, -0.0F, -INFINITY, 2.0F, NAN, -3.0F}).view({3, 3});
  gpu.write_newest(there.tails, scores.to(device));
  reference::write_newest(here.tails, scores);
  require_equal(gpu.rank_of_newest(there.scored), reference::rank_of_newest(here.scored), "the ranks");
  const at::Tensor outcomes = reference::evict_judged(here.judged, scores);
  require_equal(gpu.evict_judged(there.judged, scores.to(device)), outcomes, "the outcomes");
  for (int64_t s = 0; s < std::ssize(here.tails); ++s) {
    std::vector<Segment> left = here.tails[s].heads;
    for (int64_t h = 0; h < std::ssize(left); ++h) left[h].length -= outcomes[s][1 + h].item<int64_t>();
    require_same_rows(there.planes[s], here.planes[s], left);
  }
}

}  // namespace kvpress::ops
