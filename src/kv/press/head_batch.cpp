#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <atomic>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/press/fitting.hpp>
#include <numeric>

#include "core/no_autograd.hpp"
#include "core/stopwatch.hpp"

namespace kvpress::fitting {

HeadBatch::HeadBatch(std::span<const int64_t> heads, std::span<const int64_t> lengths, at::Device device)
    : first_head_(heads.front()) {
  const auto tensor_of = [](std::span<const int64_t> list) {
    return at::tensor(at::IntArrayRef(list.data(), list.size()));
  };
  const at::Tensor own_heads = tensor_of(heads);
  const at::Tensor all_counts = tensor_of(lengths);
  const at::Tensor counts = all_counts.index_select(0, own_heads).unsqueeze(1);
  const at::Tensor ends = all_counts.cumsum(0).index_select(0, own_heads).unsqueeze(1);
  const at::Tensor places = at::arange(counts.max().item<int64_t>());
  const at::Tensor is_real = places < counts;
  host_rows_ = (ends - counts + places).masked_fill_(~is_real, -1);
  heads_ = upload(own_heads, device);
  rows_ = upload(host_rows_.clamp_min(0).flatten(), device);
  is_real_ = upload(is_real, device);
  real_places_ = upload(is_real.flatten().nonzero().flatten(), device);
  real_rows_ = rows_.index_select(0, real_places_);
}

HeadBatch HeadBatch::of_all(std::span<const int64_t> lengths, at::Device device) {
  std::vector<int64_t> heads(lengths.size());
  std::iota(heads.begin(), heads.end(), 0);
  return {heads, lengths, device};
}

std::vector<HeadBatch> HeadBatch::cut(std::span<const int64_t> lengths, int64_t queries, at::Device device) {
  const int64_t most_weights = device.is_cpu() ? cached_weights : int64_t{1} << 26;
  constexpr int64_t short_length = 64;  // Below it, padding costs less than the launches of another batch.
  std::vector<int64_t> heads;
  for (int64_t head = 0; head < std::ssize(lengths); ++head) {
    if (lengths[head] > 0) heads.push_back(head);
  }
  std::ranges::stable_sort(heads, std::greater(), [&](int64_t head) { return lengths[head]; });
  std::vector<HeadBatch> batches;
  for (std::span<const int64_t> left = heads; !left.empty();) {
    const int64_t longest = lengths[left.front()];
    const int64_t most = std::clamp<int64_t>(most_weights / (longest * queries), 1, std::ssize(left));
    int64_t count = 1;
    while (count < most && longest <= std::max(short_length, 2 * lengths[left[count]])) ++count;
    batches.emplace_back(left.first(count), lengths, device);
    left = left.subspan(count);
  }
  return batches;
}

AttentionTarget HeadBatch::own(const AttentionTarget& target) const {
  return target.with_each([this](const at::Tensor& by_head) { return own(by_head).to(at::kFloat); });
}

PaddedEntries HeadBatch::padded(const Entries& packed) const {
  constexpr double padding_bias = -1e4;
  const auto own_rows = [this](const at::Tensor& all) {
    return all.index_select(0, rows_).unflatten(0, is_real_.sizes()).to(at::kFloat);
  };
  const auto column = packed.columns.find(std::string(logit_bias_column));
  const at::Tensor bias =
      column != packed.columns.end() ? own_rows(column->second) : at::zeros_like(is_real_, at::kFloat);
  return {own_rows(packed.keys), own_rows(packed.values), bias.masked_fill_(~is_real_, padding_bias), is_real_};
}

void HeadBatch::put(const at::Tensor& all, const at::Tensor& padded) const {
  all.index_copy_(0, real_rows_, packed(padded).to(all.scalar_type()));
}

void for_each_job(Runner& runner, at::Device device, int64_t count, const std::function<void(int64_t)>& work) {
  constexpr double seconds_between_pauses = 0.1;
  const ops::Kernels kernels = ops::active_kernels();
  for (std::atomic<int64_t> next = 0; next < count;) {
    runner.pause();
    const detail::Stopwatch watch;
    const auto take_jobs = [&](int64_t /*begin*/, int64_t /*end*/) {
      const detail::NoAutograd no_autograd;
      const ops::KernelScope scope(kernels);
      for (int64_t job = next++; job < count; job = next++) {
        work(job);
        if (watch.seconds() > seconds_between_pauses) return;
      }
    };
    // A job's own ops then take one thread, so its bits do not depend on when it runs.
    at::parallel_for(0, device.is_cpu() ? at::get_num_threads() : 1, 1, take_jobs);
  }
}

}  // namespace kvpress::fitting
