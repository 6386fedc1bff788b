#include <ATen/ATen.h>

#include "ops/checks.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops {
namespace {

using kvpress::detail::fail;

void check_top(std::string_view op, const TopK& top) {
  check_heads(op, top.heads, std::numeric_limits<int64_t>::max());
  expect(is_dense(top.scores, at::kFloat, 1) && top.scores.size(0) == total_length(top.heads), op,
         "a float32 score for each entry", top.scores);
  if (top.quotas.size() != top.heads.size())
    fail("{}: {} quotas for {} heads", op, top.quotas.size(), top.heads.size());
  for (size_t h = 0; h < top.heads.size(); ++h) {
    const auto [first, last, best] = top.quotas[h];
    if (std::min({first, last, best}) < 0 || top.quotas[h].total() > top.heads[h].length) {
      fail("{}: head {} cannot keep {} + {} + {} of {} entries", op, h, first, last, best, top.heads[h].length);
    }
  }
  if (top.shared < 0 || total_kept(top) > top.scores.size(0)) {
    fail("{}: cannot keep {} of {} entries", op, total_kept(top), top.scores.size(0));
  }
  if (top.shared == 0) return;
  expect(is_dense(top.positions, at::kInt, 1), op, "int32 positions", top.positions);
  check_planes(op, {&top.positions, 1}, top.heads, top.scores.device());
}

void check_slack(std::string_view op, int64_t slack) {
  if (slack < 0) fail("{}: the slack cannot be {}", op, slack);
}

}  // namespace

int64_t total_length(Heads heads) {
  int64_t total = 0;
  for (const Segment& head : heads) total += head.length;
  return total;
}

int64_t total_kept(const TopK& top) {
  int64_t total = top.shared;
  for (const Quota& quota : top.quotas) total += quota.total();
  return total;
}

std::vector<at::Tensor> empty_planes(Planes planes, int64_t rows) {
  std::vector<at::Tensor> result;
  for (const at::Tensor& plane : planes) {
    std::vector<int64_t> shape = plane.sizes().vec();
    shape[0] = rows;
    result.push_back(plane.is_cpu() ? cpu::empty(shape, plane.scalar_type()) : at::empty(shape, plane.options()));
  }
  return result;
}

Selected select(const TopK& top) {
  check_top("select", top);
  return ops_for("select", top.scores).select(top);
}

Compacted compact(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack) {
  check_heads("compact", heads, std::numeric_limits<int64_t>::max());
  expect(is_dense(keep, at::kBool, 1) && keep.size(0) == total_length(heads), "compact", "a bool for each entry", keep);
  check_planes("compact", planes, heads, keep.device());
  check_slack("compact", slack);
  return ops_for("compact", keep).compact(planes, heads, keep, slack);
}

Compacted select_and_compact(Planes planes, const TopK& top, int64_t slack) {
  check_top("select_and_compact", top);
  check_planes("select_and_compact", planes, top.heads, top.scores.device());
  check_slack("select_and_compact", slack);
  return ops_for("select_and_compact", top.scores).select_and_compact(planes, top, slack);
}

}  // namespace kvpress::ops
