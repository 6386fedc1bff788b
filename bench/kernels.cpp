// Each kernel beside its peers, in the same run: a counter such as `vs_twin` is the peer's time over the kernel's.
// The cases named "target" are those of bench/targets.py. A CPU runs them small, as a rehearsal.
#include <ATen/ATen.h>
#include <benchmark/benchmark.h>

#include <chrono>
#include <kvpress/model/devices.hpp>
#include <kvpress/ops/attention.hpp>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/linear.hpp>
#include <kvpress/ops/rows.hpp>
#include <kvpress/ops/select.hpp>

namespace {

using namespace kvpress;
using Work = std::function<void()>;

/// Several calls in a row, so that a GPU's queue hides the launches as it does in real use.
double seconds_of(const Work& work, at::Device device) {
  const int calls = device.is_cuda() ? 10 : 1;
  const auto wait = [&] { at::zeros({1}, device).item<float>(); };
  wait();
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) work();
  if (device.is_cuda()) wait();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}

void measure(benchmark::State& state, at::Device device, const Work& kernel, std::map<std::string, Work> peers) {
  peers["vs_twin"] = [&] {
    const ops::KernelScope twins(ops::Kernels::reference);
    kernel();
  };
  kernel();
  double best = INFINITY;
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = seconds_of(kernel, device);
    state.SetIterationTime(seconds);
    best = std::min(best, seconds);
  }
  for (const auto& [name, peer] : peers) {
    state.counters[name] =
        std::min({seconds_of(peer, device), seconds_of(peer, device), seconds_of(peer, device)}) / best;
  }
}

/// A layer's cache with random entries.
struct Cache {
  std::vector<ops::Segment> heads;
  ops::CachedHeads rows;

  Cache(const std::vector<int64_t>& lengths, RowFormat format, at::Device device) {
    for (const int64_t length : lengths) heads.push_back({heads.empty() ? 0 : heads.back().end(), length});
    const auto plane = [&] { return ops::encode_rows(at::randn({heads.back().end(), format.dim}, device), format); };
    std::vector<at::Tensor> positions;
    positions.reserve(lengths.size());
    for (const int64_t length : lengths)
      positions.push_back(at::arange(length, at::TensorOptions(device).dtype(at::kInt)));
    rows = {plane(), plane(), at::cat(positions), heads, format};
  }

  /// Reads and writes `share` of the keys and values.
  Work copy(double share) const {
    const at::Tensor source = at::cat({rows.keys, rows.values})
                                  .narrow(0, 0, std::llround(2 * share * static_cast<double>(rows.keys.size(0))));
    return [source, target = at::empty_like(source)] { target.copy_(source); };
  }
};

/// Half of the entries stay. With `heads_share`, as under adakv, a head is sure of only a fifth of its part of those.
void select_and_compact(benchmark::State& state, at::Device device, bool heads_share) {
  const int64_t length = state.range(0);
  const Cache cache(std::vector(8, length), {RowType::bfloat16, 128}, device);
  const at::Tensor scores = at::randn({8, length}, device);
  const std::vector<ops::Quota> quotas(8, {.best = heads_share ? length / 10 : length / 2});
  const ops::TopK top{scores.flatten(), cache.heads, quotas, 8 * (length / 2 - quotas[0].best), cache.rows.positions};
  const std::array planes{cache.rows.keys, cache.rows.values, cache.rows.positions};
  const auto topk_and_gather = [&] {
    const at::Tensor indices = std::get<1>(scores.topk(length / 2)).unsqueeze(2).expand({-1, -1, 128});
    for (const at::Tensor& plane : {cache.rows.keys, cache.rows.values})
      plane.view({8, length, 128}).gather(1, indices);
  };
  measure(state, device, [&] { ops::select_and_compact(planes, top, 32); },
          {{"vs_copy", cache.copy(0.5)}, {"vs_topk_gather", topk_and_gather}});
}

/// Over heads of unequal length. A copy of half the cache moves as many bytes as attention reads, so vs_copy is the
/// share of the copy bandwidth.
void attention(benchmark::State& state, at::Device device, RowType type, int64_t batch) {
  const int64_t mean = state.range(0);
  const int64_t tokens = state.range(1);
  std::vector<int64_t> lengths;
  for (int64_t i = 0; i < batch; ++i) {
    for (const int64_t quarters : {1, 7, 2, 6, 4, 4, 3, 5}) lengths.push_back(quarters * mean / 4);
  }
  const Cache cache(lengths, {type, 128}, device);
  std::vector sequences(batch, ops::AttentionSequence{cache.rows, tokens});
  for (int64_t i = 0; i < batch; ++i) sequences[i].cache.heads = cache.rows.heads.subspan(8 * i, 8);
  const at::Tensor queries =
      at::randn({batch * tokens, 32, 128}, device).to(device.is_cpu() ? at::kFloat : at::kBFloat16);
  measure(state, device, [&] { ops::attention(queries, sequences, {0.09}); }, {{"vs_copy", cache.copy(0.5)}});
}

/// Over a sealed, calibrated part, beside the same entries in bfloat16.
void calibrated_attention(benchmark::State& state, at::Device device, RowType type, RowType value_type) {
  constexpr int64_t heads = 8;
  const std::vector lengths(heads, state.range(0));
  const int64_t dim = state.range(1);
  const int64_t group = state.range(2);
  const int64_t tokens = state.range(3);
  const Cache open(std::vector(heads, tokens), {RowType::bfloat16, dim}, device);
  open.rows.positions.add_(lengths[0]);
  const at::Tensor queries =
      at::randn({tokens, heads * group, dim}, device).to(device.is_cpu() ? at::kFloat : at::kBFloat16);
  const auto over = [&](const Cache& sealed) -> Work {
    return [&] {
      ops::attention(queries, std::array{ops::AttentionSequence{open.rows, tokens, {&sealed.rows, 1}}}, {0.09});
    };
  };
  Cache calibrated(lengths, {type, dim}, device);
  calibrated.rows.value_format = {value_type, dim};
  calibrated.rows.values = Cache(lengths, *calibrated.rows.value_format, device).rows.values;
  calibrated.rows.calibration = (0.5 + at::rand({heads, 3, dim}, device)).to(at::kBFloat16);
  const Cache bfloat16(lengths, {RowType::bfloat16, dim}, device);
  measure(state, device, over(calibrated), {{"vs_bfloat16", over(bfloat16)}});
}

/// The scoring pass of snapkv, with 64 queries, of kvzip, with half, or of observed_attention, with all.
void received_attention(benchmark::State& state, at::Device device) {
  const int64_t length = state.range(0);
  const int64_t tokens = state.range(1);
  const Cache cache(std::vector(8, length), {RowType::bfloat16, 128}, device);
  const at::Tensor queries = at::randn({tokens, 32, 128}, device).to(device.is_cpu() ? at::kFloat : at::kBFloat16);
  measure(state, device, [&] { ops::received_attention(queries, length - tokens, cache.rows, {0.09}); }, {});
}

void linear(benchmark::State& state, at::ScalarType type) {
  const ops::Projection projection{at::randn({12'288, 2048}).to(type)};
  const at::Tensor input = at::randn({state.range(0), 2048});
  measure(state, at::kCPU, [&] { ops::linear(input, {&projection, 1}); },
          {{"vs_aten_16_bit", [&, narrow = input.to(type)] { at::linear(narrow, projection.weight); }}});
}

}  // namespace

int main(int argc, char** argv) {
  const auto add = [](const std::string& name, auto... arguments) {
    return benchmark::RegisterBenchmark(name, arguments...)
        ->UseManualTime()
        ->Unit(benchmark::kMicrosecond)
        ->Iterations(20);
  };
  const at::Device cpu = at::kCPU;
  // 8 heads of this many entries are 1 GiB on a GPU.
  const auto add_targets = [&](at::Device device, int64_t entries) {
    const std::string prefix = device.str() + "/target/";
    add(prefix + "attention_alone", attention, device, RowType::bfloat16, 1)->Args({entries, 1});
    add(prefix + "attention_in_batch", attention, device, RowType::bfloat16, 32)->Args({entries / 32, 1});
    add(prefix + "select", select_and_compact, device, false)->Arg(entries / 2);
    add(prefix + "select_shared", select_and_compact, device, true)->Arg(entries / 2);
  };
  add_targets(cpu, 4096);
  add("cpu/select_and_compact", select_and_compact, cpu, false)->Arg(4096)->Arg(32'768);
  add("cpu/attention/bfloat16", attention, cpu, RowType::bfloat16, 1)->Args({32'768, 1})->Args({2048, 512});
  const std::map<std::string, RowType> widths{
      {"int8", RowType::int8}, {"int4", RowType::int4}, {"int3", RowType::int3}, {"int2", RowType::int2}};
  for (const auto& [name, type] : widths) {
    add("cpu/calibrated_attention/" + name, calibrated_attention, cpu, type, type)
        ->ArgNames({"entries", "dim", "group", "tokens"})
        ->Args({4096, 64, 3, 1})
        ->Args({16'384, 128, 4, 1})
        ->Args({4096, 64, 3, 16});
  }
  add("cpu/received_attention", received_attention, cpu)->Args({4096, 64});
  add("cpu/linear/bfloat16", linear, at::kBFloat16)->Arg(1)->Arg(8)->Arg(256);
  add("cpu/linear/float16", linear, at::kHalf)->Arg(1)->Arg(8);
  for (const at::Device gpu : cuda_devices()) {
    add_targets(gpu, 262'144);
    add(gpu.str() + "/attention/bfloat16", attention, gpu, RowType::bfloat16, 1)->Args({4096, 1});
    // Either side of where flash attention takes over from our kernel, and a chunk of a prefill.
    add(gpu.str() + "/attention/bfloat16", attention, gpu, RowType::bfloat16, 1)->ArgsProduct({{8192}, {15, 16, 512}});
    add(gpu.str() + "/calibrated_attention/int4", calibrated_attention, gpu, RowType::int4, RowType::int4)
        ->Args({16'384, 128, 4, 1});
    add(gpu.str() + "/calibrated_attention/k8v4", calibrated_attention, gpu, RowType::int8, RowType::int4)
        ->ArgsProduct({{16'384}, {128}, {4}, {1, 15, 16, 512}});
    add(gpu.str() + "/received_attention", received_attention, gpu)
        ->Args({32'768, 64})
        ->Args({4096, 2048})
        ->Args({4096, 4096});
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
