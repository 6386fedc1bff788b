#include "cache/entries.hpp"

#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>

namespace kvpress::detail {
namespace {

constexpr int64_t position_bits = 32;

}  // namespace

at::Tensor positions_in(const at::Tensor& ids) { return ids.bitwise_and((int64_t{1} << position_bits) - 1); }

at::Tensor EntryList::between(int64_t first, int64_t end) const {
  const at::Tensor positions = positions_in(ids);
  return (positions >= first) & (positions < end);
}

std::vector<int64_t> Entries::lengths(int64_t heads) const {
  std::vector<int64_t> each(heads);
  for (const int64_t id : std::span(ids.const_data_ptr<int64_t>(), ids.size(0))) ++each[id >> position_bits];
  return each;
}

at::Tensor ids_in(const at::Tensor& mask, int64_t first_head, int64_t first_position) {
  const at::Tensor heads = at::arange(first_head, first_head + mask.size(0)).bitwise_left_shift(position_bits);
  return (heads.unsqueeze(1) + at::arange(first_position, first_position + mask.size(1))).masked_select(mask);
}

EntryList list_entries(CachePart& part) {
  const EntryList list{at::empty({part.entries()}, at::kLong), at::empty({part.entries()}, at::kLong)};
  const at::Tensor positions = part.host_positions();
  const auto* const position = positions.const_data_ptr<int32_t>();
  auto* id = list.ids.data_ptr<int64_t>();
  auto* place = list.rows.data_ptr<int64_t>();
  for (int64_t head = 0; head < part.heads(); ++head) {
    const ops::Segment segment = part.segments()[head];
    for (int64_t row = segment.offset; row < segment.end(); ++row) {
      *id++ = (head << position_bits) + position[row];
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

void refill(CachePart& part, const Entries& entries) {
  std::vector<at::Tensor> planes{entries.keys, entries.values, positions_in(entries.ids).to(at::kInt)};
  std::vector<std::string> names;
  for (const auto& [name, column] : entries.columns) {
    names.push_back(name);
    planes.push_back(column);
  }
  part.replace(std::move(planes), std::move(names), entries.lengths(part.heads()));
}

}  // namespace kvpress::detail
