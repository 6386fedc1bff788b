#include "cache/entries.hpp"

#include <ATen/ATen.h>

#include <bit>
#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "ops/backend.hpp"
#include "ops/calibration.hpp"

namespace kvpress {
namespace {

constexpr int64_t position_bits = std::countr_zero(static_cast<uint64_t>(ids_of_a_head));

}  // namespace

at::Tensor heads_in(const at::Tensor& ids) { return ids.bitwise_right_shift(position_bits); }
at::Tensor positions_in(const at::Tensor& ids) { return ids.bitwise_and((int64_t{1} << position_bits) - 1); }

std::vector<int64_t> Entries::lengths(int64_t heads) const {
  std::vector<int64_t> each(heads);
  for (const int64_t id : std::span(ids.const_data_ptr<int64_t>(), ids.size(0))) ++each[id >> position_bits];
  return each;
}

at::Tensor entry_ids(const at::Tensor& mask, int64_t first_head, int64_t first_position) {
  const at::Tensor heads = at::arange(first_head, first_head + mask.size(0)).bitwise_left_shift(position_bits);
  return (heads.unsqueeze(1) + at::arange(first_position, first_position + mask.size(1))).masked_select(mask);
}

Entries Entries::selected(const at::Tensor& mask) const {
  const at::Tensor places = mask.nonzero().flatten();
  const at::Tensor rows = upload(places, keys.device());
  Entries some{ids.index_select(0, places), keys.index_select(0, rows), values.index_select(0, rows)};
  for (const auto& [name, column] : columns) some.columns[name] = column.index_select(0, rows);
  return some;
}

Entries merge_entries(std::span<const Entries> all) {
  if (all.size() == 1) return all[0];
  const auto joined = [&](const auto& tensor_of) {
    std::vector<at::Tensor> pieces;
    for (const Entries& some : all) pieces.push_back(std::invoke(tensor_of, some));
    return at::cat(pieces);
  };
  const auto [ids, host_order] = joined(&Entries::ids).sort();
  const at::Tensor order = upload(host_order, all[0].keys.device());
  Entries merged{ids, joined(&Entries::keys).index_select(0, order), joined(&Entries::values).index_select(0, order)};
  for (const Entries& some : all) merged.columns.insert(some.columns.begin(), some.columns.end());
  for (auto& column : merged.columns) {
    const auto own_or_zeros = [&](const Entries& some) {
      const auto own = some.columns.find(column.first);
      return own != some.columns.end() ? own->second : at::zeros(some.ids.sizes(), column.second.options());
    };
    column.second = joined(own_or_zeros).index_select(0, order);
  }
  return merged;
}

namespace detail {

at::Tensor EntryList::between(int64_t first, int64_t end) const {
  const at::Tensor positions = positions_in(ids);
  return (positions >= first) & (positions < end);
}

EntryList list_entries(CachePart& part, TokenRange range) {
  const std::vector<ops::Segment> segments = part.segments_in(range);
  const int64_t count = ops::total_length(segments);
  const EntryList list{at::empty({count}, at::kLong), at::empty({count}, at::kLong)};
  const Coverage& coverage = part.coverage();
  const at::Tensor positions = coverage.consecutive ? at::Tensor() : part.host_positions();
  const auto* const position = coverage.consecutive ? nullptr : positions.const_data_ptr<int32_t>();
  auto* id = list.ids.data_ptr<int64_t>();
  auto* place = list.rows.data_ptr<int64_t>();
  for (int64_t head = 0; head < part.heads(); ++head) {
    const int64_t row_to_position = coverage.end - part.segments()[head].end();
    for (int64_t row = segments[head].offset; row < segments[head].end(); ++row) {
      *id++ = (head << position_bits) + (position != nullptr ? position[row] : row + row_to_position);
      *place++ = row;
    }
  }
  return list;
}

Entries copy_entries(const CachePart& part, const EntryList& list) {
  const at::Tensor rows = upload(list.rows, part.device());
  const auto from = [&](size_t plane) { return part.plane(plane).index_select(0, rows); };
  Entries copies{list.ids, from(CachePart::keys), from(CachePart::values)};
  for (const std::string& name : part.columns()) copies.columns[name] = from(part.find_column(name));
  return copies;
}

Entries decode_entries(const CachePart& part, const EntryList& list, RowFormat format) {
  Entries copies = copy_entries(part, list);
  if (part.format() == format) return copies;
  const std::vector<int64_t> lengths = copies.lengths(part.heads());
  copies.keys = ops::encode_rows(part.decode(CachePart::keys, copies.keys, lengths), format);
  copies.values = ops::encode_rows(part.decode(CachePart::values, copies.values, lengths), format);
  return copies;
}

void check_replacement(const Replacement& replacement, const CachePart& part, TokenRange range, const at::Tensor& all) {
  const auto require = [](bool holds, std::string_view what) {
    if (!holds) fail("a replacement needs {}", what);
  };
  const auto is_like = [&](const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType type) {
    return tensor.defined() && tensor.sizes() == shape && tensor.scalar_type() == type && tensor.is_contiguous() &&
           tensor.device() == part.device();
  };
  std::vector<at::Tensor> ids;
  const auto check = [&](const Entries& entries, RowFormat keys, RowFormat values) {
    const at::Tensor& own = ids.emplace_back(entries.ids);
    require(own.defined() && own.is_cpu() && own.dim() == 1 && own.scalar_type() == at::kLong && own.is_contiguous() &&
                (own.slice(0, 1) > own.slice(0, 0, -1)).all().item<bool>(),
            "ids that are int64, contiguous, rising and on the CPU");
    const auto has_rows = [&](const at::Tensor& rows, RowFormat format) {
      const at::Tensor like = ops::empty_rows(0, format, at::kCPU);
      return is_like(rows, {own.size(0), like.size(1)}, like.scalar_type());
    };
    require(has_rows(entries.keys, keys) && has_rows(entries.values, values),
            "a key and a value for each id, in their formats, contiguous and on the layer's device");
    for (const auto& [name, column] : entries.columns)
      require(is_like(column, own.sizes(), at::kFloat), "a float32 for each id in the column " + name);
  };
  check(replacement.exact, part.format(), part.format());
  const int64_t dim = part.format().dim;
  for (const RoundedBlock& block : replacement.rounded) {
    for (const RowFormat format : {block.key_format, block.value_format})
      require(format.quantized() && format.dim == dim, "quantized formats of the heads' size in a rounded block");
    require(is_like(block.calibration, {part.heads(), ops::calibration_rows, dim}, at::kBFloat16),
            "a calibration from ops::calibrate() in a rounded block");
    check(block.entries, block.key_format, block.value_format);
    require(range.first <= block.first && block.first < block.end && block.end <= range.end &&
                EntryList{block.entries.ids}.between(block.first, block.end).all().item<bool>(),
            "a rounded block's positions within its range, and that within the layer's");
  }
  const at::Tensor named = at::cat(ids);
  require(at::isin(all, named).sum().item<int64_t>() == named.size(0), "ids of the layer's entries, each once");
}

void refill(CachePart& part, const Entries& entries) {
  std::vector<at::Tensor> planes{entries.keys, entries.values, positions_in(entries.ids).to(at::kInt)};
  std::vector<std::string> names;
  for (const auto& [name, column] : entries.columns) {
    names.push_back(name);
    planes.push_back(column);
  }
  part.replace(std::move(planes), std::move(names), entries.lengths(part.heads()));
}

}  // namespace detail
}  // namespace kvpress
