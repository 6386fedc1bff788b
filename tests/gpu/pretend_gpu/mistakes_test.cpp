// Plants each mistake that the pretend GPU is there to catch.
#include <ATen/CPUGeneratorImpl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <kvpress/ops/threshold.hpp>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using Catch::Matchers::ContainsSubstring;
using pretend_gpu::take_counts;
using pretend_gpu::Tally;

namespace {

const at::Device first(at::kCUDA, 0);
const at::Device second(at::kCUDA, 1);

bool crashes(const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGSEGV, SIG_DFL);
    work();
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV;
}

/// Two sequences of 3 queries, over 5 and 3 keys with slack after each.
struct Flash {
  at::Tensor queries = at::randn({6, 2, 16}, first).to(at::kBFloat16);
  at::Tensor keys = at::randn({12, 1, 16}, first).to(at::kBFloat16);
  at::Tensor query_offsets = at::tensor({0, 3, 6}).to(first);
  at::Tensor key_offsets = at::tensor({0, 7, 12}).to(first);
  at::Tensor lengths = at::tensor({5, 3}).to(first);
  int64_t max_q = 3;
  int64_t max_k = 5;
  std::optional<double> scale;

  at::Tensor run() const {
    return std::get<0>(at::_flash_attention_forward(queries, keys, keys, query_offsets, key_offsets, max_q, max_k, 0,
                                                    true, false, scale, {}, {}, lengths));
  }
};

}  // namespace

TEST_CASE("what CUDA accepts works") {
  CHECK((at::arange(4, first) * at::scalar_tensor(2)).view({2, 2}).t().sum().item<int>() == 12);
  CHECK(at::arange(4, first).index({at::tensor({3L})}).item<int>() == 3);
  const at::Tensor moved = at::arange(4, first).to(second) + 1;
  CHECK((moved.device() == second && moved.cpu().equal(at::arange(1, 5))));
}

TEST_CASE("mixed devices and a CPU generator are refused") {
  const at::Tensor ones = at::ones({4}, first);
  CHECK_THROWS_WITH(ones + at::ones({4}), ContainsSubstring("mixes a CPU tensor"));
  CHECK_THROWS_WITH(at::ones({1}).add_(ones[0]), ContainsSubstring("mixes a CPU tensor"));
  CHECK_THROWS_WITH(ones.index_select(0, at::arange(2)), ContainsSubstring("mixes a CPU tensor"));
  CHECK_THROWS_WITH(at::cat({ones, at::ones({4})}), ContainsSubstring("mixes a CPU tensor"));
  CHECK_THROWS_WITH(ones + at::ones({4}, second), ContainsSubstring("mixes cuda:0 and cuda:1"));
  CHECK_THROWS_WITH(at::ones({4}, at::Device(at::kCUDA, 2)), ContainsSubstring("no cuda:2"));
  CHECK_THROWS_WITH(at::rand({4}, at::detail::createCPUGenerator(1), first), ContainsSubstring("CPU generator"));
}

TEST_CASE("the host cannot touch device memory, even after a kernel has") {
  const at::Tensor scores = at::ones({1, 4}, first);
  ops::masked_key_indices(scores, 0);
  const auto read = [](const at::Tensor& tensor) {
    [[maybe_unused]] const volatile float value = *tensor.const_data_ptr<float>();
  };
  const at::Tensor on_host = scores.cpu();
  CHECK_FALSE(crashes([&] { read(on_host); }));
  CHECK(crashes([&] { read(scores); }));
  CHECK(crashes([&] { *scores.data_ptr<float>() = 0; }));
  pretend_gpu::record_graph(first, [&] { scores.add_(1); })();
  CHECK(crashes([&] { read(scores); }));
}

TEST_CASE("a kernel cannot touch another device's memory") {
  const at::Tensor scores = at::ones({1, 4}, first);
  const auto claiming = [&](at::Device device) {
    return at::for_blob(scores.data_ptr(), {1, 4}).options(device).target_device(device).make_tensor();
  };
  CHECK_FALSE(crashes([&] { ops::masked_key_indices(claiming(first), 0); }));
  CHECK(crashes([&] { ops::masked_key_indices(claiming(second), 0); }));
}

TEST_CASE("new memory is NaN, also when it is used again") {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf, at::kFloat}) {
    const at::Tensor fresh = at::empty({1000}, at::TensorOptions(first).dtype(type));
    CHECK(fresh.isnan().all().item<bool>());
    fresh.zero_();
  }
}

TEST_CASE("index_add sums in another order each time, and add_rows does not") {
  const at::Tensor rows = at::randn({100'000}, first);
  const at::Tensor index = at::randint(8, {100'000}, at::TensorOptions(first).dtype(at::kLong));
  const at::Tensor zeros = at::zeros({8}, first);
  CHECK_FALSE(zeros.index_add(0, index, rows).equal(zeros.index_add(0, index, rows)));
  CHECK(add_rows(zeros, index, rows).equal(add_rows(zeros, index, rows)));
  const at::Tensor exact = at::zeros({8}, at::kDouble).index_add(0, index.cpu(), rows.to(at::kCPU, at::kDouble));
  CHECK(max_difference(zeros.index_add(0, index, rows), exact) < 0.01);
  CHECK(max_difference(add_rows(zeros, index, rows), exact) < 0.01);
}

TEST_CASE("flash attention lines up the last query with the last key, and skips the slack") {
  const Flash call;
  call.keys.slice(0, 5, 7).fill_(NAN);
  const at::Tensor keys = call.keys.slice(0, 0, 5).to(at::kCPU, at::kFloat).transpose(0, 1);
  const at::Tensor queries = call.queries.slice(0, 0, 3).to(at::kCPU, at::kFloat).transpose(0, 1);
  const at::Tensor expected =
      at::scaled_dot_product_attention(queries, keys, keys, at::ones({3, 5}, at::kBool).tril(2));
  CHECK(max_difference(call.run().slice(0, 0, 3).transpose(0, 1), expected) < 0x1p-5);
}

TEST_CASE("flash attention's preconditions are checked") {
  const auto refused = [](const char* cause, const std::function<void(Flash&)>& spoil) {
    Flash call;
    spoil(call);
    CHECK_THROWS_WITH(call.run(), ContainsSubstring(cause));
  };
  const auto for_both = [](const std::function<at::Tensor(const at::Tensor&)>& change) {
    return [change](Flash& call) {
      call.queries = change(call.queries);
      call.keys = change(call.keys);
    };
  };
  refused("16-bit", for_both([](const at::Tensor& all) { return all.to(at::kFloat); }));
  refused("multiple of 8", for_both([](const at::Tensor& all) { return all.slice(2, 0, 12); }));
  refused("up to 256", for_both([](const at::Tensor& all) { return all.repeat({1, 1, 17}); }));
  refused("contiguous last", for_both([](const at::Tensor& all) { return all.slice(2, 0, 16, 2); }));
  refused("aligned", for_both([](const at::Tensor& all) { return all.slice(2, 1, 9); }));
  refused("one type", [](Flash& call) { call.keys = call.keys.to(at::kHalf); });
  refused("divide", [](Flash& call) { call.keys = call.keys.repeat({1, 3, 1}); });
  refused("int32", [](Flash& call) { call.key_offsets = call.key_offsets.to(at::kLong); });
  refused("CPU tensor", [](Flash& call) { call.lengths = call.lengths.cpu(); });
  refused("a length for each", [](Flash& call) { call.lengths = call.lengths.slice(0, 1); });
  refused("within their tensors", [](Flash& call) { call.keys = call.keys.slice(0, 0, 9); });
  refused("max_q and max_k", [](Flash& call) { call.max_q = 2; });
  refused("max_q and max_k", [](Flash& call) { call.max_k = 4; });
  refused("a max_q above 1", [](Flash& call) { call.max_q = 1; });
  refused("a positive scale", [](Flash& call) { call.scale = 0; });
  refused("at most 65535", [](Flash& call) { call.query_offsets = at::zeros({65537}, call.lengths.options()); });
}

TEST_CASE("a copy waits unless it is non-blocking and of pinned memory") {
  const at::Tensor pageable = at::ones({50});
  const at::Tensor pinned = at::empty({50}, at::TensorOptions().pinned_memory(true)).fill_(1);
  take_counts();
  const at::Tensor there = pinned.to(first, /*non_blocking=*/true);
  upload_into(there, pageable);
  upload(pageable.slice(0, 0, 10), first);
  pretend_gpu::Counts counts = take_counts();
  CHECK((counts.syncs.empty() && counts.to_device_bytes == 440));
  there.copy_(pageable, /*non_blocking=*/true);
  there.copy_(pinned);
  pageable.copy_(there, /*non_blocking=*/true);
  CHECK(take_counts().syncs == Tally{{"blocking upload", 2}, {"download", 1}});
  Model::load(tiny_model("llama"), {.devices = {first}});
  counts = take_counts();
  CHECK((counts.syncs["blocking upload"] > 0 && counts.to_device_bytes == 0));
}

TEST_CASE("launches, waits, allocations, downloads and attention shapes are counted") {
  const at::Tensor on_host = at::ones({2, 50});
  take_counts();
  const at::Tensor scores = upload(on_host, first);
  const at::Tensor halved = scores.t().view({50, 2}).exp();
  ops::rank_of_last(scores[0], std::array{ops::Segment{0, 50}});
  pretend_gpu::Counts counts = take_counts();
  CHECK(counts.launches == Tally{{"aten::exp", 1}, {"count_higher", 1}});
  CHECK((counts.syncs.empty() && counts.allocations == 3 && counts.largest_allocation == 400));
  CHECK_FALSE(pretend_gpu::is_idle());

  CHECK(halved.cpu().numel() + on_host.to(first).nonzero().size(0) + scores[0][0].item<int64_t>() == 201);
  counts = take_counts();
  CHECK(counts.syncs == Tally{{"download", 2}, {"blocking upload", 1}, {"aten::nonzero", 1}});
  CHECK((counts.to_host_bytes == 404 && pretend_gpu::is_idle()));

  for (const int64_t keys : {5, 6, 5}) {
    const at::Tensor all = at::ones({1, 1, keys, 8}, first);
    at::scaled_dot_product_attention(all.slice(2, 0, 1), all, all);
  }
  CHECK(take_counts().attention_shapes == 2);
}
