#include "ops/fused_attention.hpp"

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>

namespace kvpress::ops {
namespace {

struct TaskTable {
  TaskTable(const std::vector<FusedTask>& tasks, at::Device device) {
    const int64_t count = std::ssize(tasks);
    const at::Tensor table = at::zeros({3, count + 1}, at::kInt);
    auto cells = table.accessor<int32_t, 2>();
    for (int64_t i = 0; i < count; ++i) {
      const auto& [queries, keys] = tasks[i];
      cells[0][i + 1] = c10::checked_convert<int32_t>(cells[0][i] + queries, "int32");
      cells[1][i] = static_cast<int32_t>(keys.offset);
      cells[1][i + 1] = c10::checked_convert<int32_t>(keys.end(), "int32");
      cells[2][i] = static_cast<int32_t>(keys.length);
      most_queries = std::max(most_queries, queries);
      most_keys = std::max(most_keys, keys.length);
    }
    const at::Tensor there = upload(table, device);
    query_offsets = there[0];
    key_offsets = there[1];
    lengths = there[2].narrow(0, 0, count);
  }

  at::Tensor query_offsets;
  at::Tensor key_offsets;
  at::Tensor lengths;
  int64_t most_queries = 0;
  int64_t most_keys = 0;
};

}  // namespace

FusedResult fused_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                            const std::vector<FusedTask>& tasks, double scale, FusedMask mask) {
  const TaskTable table(tasks, queries.device());
  if (queries.size(2) <= widest_flash_row) {
    constexpr int64_t no_limit = -1;
    const auto results = at::_flash_attention_forward(
        queries, keys.unsqueeze(1), values.unsqueeze(1), table.query_offsets, table.key_offsets, table.most_queries,
        table.most_keys, /*dropout_p=*/0, mask.causal, /*return_debug_mask=*/false, scale,
        /*window_size_left=*/mask.window > 0 ? std::min(mask.window, table.most_keys) - 1 : no_limit,
        /*window_size_right=*/mask.causal ? 0 : no_limit, table.lengths);
    return {std::get<0>(results).contiguous(), std::get<1>(results), table.lengths};
  }

  constexpr int64_t causal_from_last_key = 2;
  const auto for_group = [&](const at::Tensor& rows) { return rows.unsqueeze(1).expand({1, -1, queries.size(1), -1}); };
  const auto results = at::_efficient_attention_forward(
      queries.unsqueeze(0), for_group(keys), for_group(values), /*bias=*/{}, table.query_offsets, table.key_offsets,
      table.most_queries, table.most_keys, /*dropout_p=*/0, mask.causal ? causal_from_last_key : 0,
      /*compute_log_sumexp=*/true, scale, table.lengths);
  std::vector<at::Tensor> log_sums = std::get<1>(results).unbind();  // [group, padded queries] each
  for (size_t i = 0; i < tasks.size(); ++i) log_sums[i] = log_sums[i].narrow(1, 0, tasks[i].queries);
  return {std::get<0>(results)[0], at::cat(log_sums, 1), table.lengths};
}

}  // namespace kvpress::ops
