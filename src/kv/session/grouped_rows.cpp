#include "session/grouped_rows.hpp"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

namespace kvpress::detail {
namespace {

constexpr int64_t group_header_bytes = 4;

int64_t channels_per_group(RowFormat format) { return format.type == RowType::int8 ? 64 : 32; }
int64_t groups_per_row(RowFormat format) { return at::ceil_div(format.dim, channels_per_group(format)); }

}  // namespace

int64_t grouped_row_bytes(RowFormat format) {
  const int64_t codes =
      format.type == RowType::int8 ? at::round_up<int64_t>(format.dim, 16) : 16 * groups_per_row(format);
  return group_header_bytes * groups_per_row(format) + codes;
}

at::Tensor unpack_grouped_rows(const at::Tensor& rows, RowFormat format) {
  const int64_t groups = groups_per_row(format);
  const at::Tensor headers = rows.slice(1, 0, group_header_bytes * groups).clone(at::MemoryFormat::Contiguous);
  const at::Tensor codes = rows.slice(1, group_header_bytes * groups);
  if (format.type == RowType::int8) {
    const at::Tensor scales = headers.view(at::kFloat).repeat_interleave(channels_per_group(format), 1);
    return codes.view(at::kChar).slice(1, 0, format.dim) * scales.slice(1, 0, format.dim);
  }
  const at::Tensor terms = headers.view(at::kBFloat16).to(at::kFloat).unflatten(1, {groups, 2});  // Scale, minimum
  const at::Tensor pairs = codes.unflatten(1, {groups, 16});
  const at::Tensor nibbles = at::cat({pairs.bitwise_and(15), pairs.bitwise_right_shift(4)}, 2);
  return (nibbles * terms.narrow(2, 0, 1) + terms.narrow(2, 1, 1)).flatten(1).slice(1, 0, format.dim).contiguous();
}

}  // namespace kvpress::detail
