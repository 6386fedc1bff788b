#include <ATen/Parallel.h>
#include <hwy/targets.h>

#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>

#include "cli/twins/twin_checks.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::ops;
using kvpress::test::max_difference;

TEST_CASE("kernels equal their twins on every instruction set and thread count") {
  const int threads = at::get_num_threads();
  uint64_t seed = 0;
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    for (const int count : {1, 2, 5}) {
      at::set_num_threads(count);
      for (const TwinCheck& check : twin_checks()) {
        CAPTURE(cpu_target(), count, check.name, ++seed);
        const at::Device device = check.has_kernels_on(test::device().type()) ? test::device() : at::kCPU;
        if (device.is_cpu() && test::is_pretend_gpu()) continue;  // The run on the CPU does just this.
        if (check.has_kernels_on(device.type())) CHECK_NOTHROW(check.run(tuned_ops(), device, seed));
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  at::set_num_threads(threads);
}

TEST_CASE("a long first prefill, which a GPU gives to cuDNN, equals the twin") {
  constexpr int64_t tokens = 32'768;
  const int64_t dim = at::globalContext().hasCuDNN() ? 128 : 8;  // Otherwise a CPU does the work.
  const at::Device device = test::device();
  const std::array<Segment, 2> heads{{{8, tokens}, {tokens + 40, tokens}}};
  const auto plane = [&] {
    const at::Tensor rows = at::full({heads[1].end() + 5, dim}, NAN, at::kBFloat16);
    for (const Segment& head : heads) rows.narrow(0, head.offset, tokens).normal_();
    return rows.to(device);
  };
  CachedHeads cache{
      plane(), plane(), at::arange(heads[1].end() + 5, at::kInt).to(device), heads, {RowType::bfloat16, dim}};
  const at::Tensor queries = at::randn({tokens, 5, dim}).to(at::kBFloat16).to(device);
  const AttentionOptions options{2 / std::sqrt(dim)};
  const at::Tensor got = attention(queries.to(device.is_cpu() ? at::kFloat : at::kBFloat16).slice(1, 1),
                                   std::array{AttentionSequence{cache, tokens}}, options);

  const KernelScope twins(Kernels::reference);
  for (const int64_t end : {int64_t{30}, tokens / 2, tokens}) {
    const std::array<Segment, 2> so_far{{{heads[0].offset, end}, {heads[1].offset, end}}};
    cache.heads = so_far;
    const at::Tensor expected = attention(queries.slice(0, end - 20, end).slice(1, 1).to(at::kFloat),
                                          std::array{AttentionSequence{cache, 20}}, options);
    CHECK(((got.slice(0, end - 20, end) - expected).norm() / expected.norm()).item<double>() < 0x1p-7);
  }
}

TEST_CASE("a NaN key shows in the attention that its head receives") {
  const at::Device device = test::device();
  const std::array<Segment, 2> heads{{{0, 100}, {100, 100}}};
  const at::Tensor keys = at::randn({200, 8});
  keys[70][2] = NAN;
  const CachedHeads cache{
      keys.to(device), keys.to(device), at::arange(100, at::kInt).repeat({2}).to(device), heads, {RowType::float32, 8}};
  for (const auto gather : {received_attention, peak_attention}) {
    const at::Tensor is_nan = gather(at::randn({40, 2, 8}).to(device), 60, cache, {})[0].isnan().cpu();
    CHECK(is_nan.equal(at::arange(200) < 100));
  }
}

TEST_CASE("of equal scores the later entry stays, and pins need no score") {
  const KernelScope scope(GENERATE(Kernels::tuned, Kernels::reference));
  const std::array<Segment, 2> heads{{{0, 5}, {6, 3}}};
  const std::array<Quota, 2> quotas{{{.first = 1, .best = 1}, {.last = 1}}};
  const TopK top{at::tensor({-9.0F, 1.0F, 1.0F, 1.0F, -0.0F, 1.0F, 1.0F, -9.0F}), heads, quotas, 1,
                 at::tensor({0, 1, 2, 3, 4, -1, 1, 2, 9})};
  // Entries 2 and 6 tie in score and position, so the later head wins.
  CHECK(ops::select(top).keep.equal(at::tensor({1, 0, 0, 1, 0, 0, 1, 1}).to(at::kBool)));
}

TEST_CASE("the products read a batch exactly as they read one row") {
  const Projection projection{at::randn({70, 100}).to(at::kBFloat16)};
  const at::Tensor input = at::randn({11, 100});
  const at::Tensor together = linear(input, {&projection, 1});
  for (int64_t row = 0; row < 11; ++row)
    CHECK(together[row].equal(linear(input.narrow(0, row, 1), {&projection, 1})[0]));
  CHECK(max_difference(together, at::mm(input.to(at::kDouble), projection.weight.to(at::kDouble).t())) < 1e-4);
}

TEST_CASE("fronts refuse what would take a kernel out of bounds") {
  const std::array<Segment, 1> heads{{{2, 4}}};
  const std::array<Quota, 1> too_many{{{.first = 2, .best = 3}}};
  const at::Tensor short_plane = at::zeros({5, 8});
  CHECK_REFUSED(ops::select({at::zeros({4}), heads, too_many}), "cannot keep");
  CHECK_REFUSED(ops::select({at::zeros({3}), heads, too_many}), "a float32 score for each entry");
  CHECK_REFUSED(compact({&short_plane, 1}, heads, at::ones({4}, at::kBool), 0), "does not fit");
  const CachedHeads cache{at::zeros({6, 8}), at::zeros({6, 8}), at::zeros({6}, at::kInt), heads, {RowType::float32, 8}};
  CHECK_REFUSED(append(cache, at::zeros({1, 1, 8}), at::zeros({1, 1, 8}), 0), "does not fit");
  const AttentionSequence five{cache, 5};
  CHECK_REFUSED(attention(at::zeros({5, 2, 8}), {&five, 1}, {}), "must end with");
  const MaskedKeys beyond{at::full({1, 1}, 9, at::kInt), at::ones({1}, at::kLong)};
  CHECK_REFUSED(evict_tail({&cache.keys, 1}, heads, 2, beyond), "within the tail");
  const Projection narrow{at::zeros({4, 7})};
  CHECK_REFUSED(linear(short_plane, {&narrow, 1}), "[4, 7]");
}
