#include <ATen/ATen.h>

#include <kvpress/core/upload.hpp>
#include <kvpress/ops/rows.hpp>
#include <numbers>

#include <kvpress/cache/replacement.hpp>
#include "cache/entries.hpp"
#include "cache/layer_cache.hpp"
#include "ops/backend.hpp"
#include "ops/calibration.hpp"
#include "ops/row_copies.hpp"

// How entries get into a layer's rounded parts.
namespace kvpress::detail {
namespace {

/// A long run is cut into blocks with a calibration each, but only where heads have this many entries in each.
constexpr int64_t least_block_entries = 256;

struct ExactSource {
  CachePart* part;
  EntryList list;
};

/// [heads, 3, dim], for plain `entries` and for those that up to `ahead` later positions will bring.
at::Tensor calibration_for(const Entries& entries, int64_t heads, const RoundingRun& run, int64_t ahead) {
  const at::Device device = entries.keys.device();
  const at::Tensor query_sizes = run.query_energy.defined()
                                     ? ops::query_sizes(run.query_energy, run.rope->frequencies().size(0))
                                     : at::ones({heads, run.key_format.dim}, device);
  const std::vector<int64_t> counts = entries.lengths(heads);
  const at::Tensor lengths = at::tensor(counts).unsqueeze(1);
  at::Tensor keys = entries.keys;
  if (ahead > 0) {
    const at::Tensor all_places = at::arange(std::ranges::max(counts));
    const at::Tensor places = all_places.masked_select(all_places < lengths);
    // Later keys are like these, but RoPE has turned them further. The golden ratio spreads the samples evenly.
    keys = run.rope->shift(keys, upload((places * std::numbers::phi).frac() * ahead, device));
  }
  const at::Tensor own = ops::calibrate_packed(keys, entries.values, counts, query_sizes);

  // A few keys say nothing about how channels vary, so such a head is balanced by its queries alone.
  const at::Tensor none = at::zeros_like(query_sizes).unsqueeze(1);
  const at::Tensor is_balance = at::arange(ops::calibration_rows) == ops::key_balance;
  const at::Tensor is_guess = ((lengths < least_calibrated_entries) & is_balance).unsqueeze(2);
  return at::where(upload(is_guess, device), ops::calibrate(none, none, query_sizes), own);
}

/// The position up to which a calibration for the run is to hold.
int64_t horizon_for(const RoundingRun& run) {
  // A short rest of a document would not pay for another.
  const bool rest_is_short = run.last_end - run.first <= calibrated_tokens + calibrated_tokens / 16;
  return std::max(run.end, rest_is_short ? run.last_end : run.first + calibrated_tokens);
}

/// Rounds plain `entries`, which lie before `end`, into a copy of the part.
void extend_rounded(CachePart& part, Entries entries, int64_t end) {
  const std::vector<int64_t> lengths = entries.lengths(part.heads());
  entries.keys = part.encode(CachePart::keys, entries.keys, lengths);
  entries.values = part.encode(CachePart::values, entries.values, lengths);
  part.cover_until(end);
  refill(part, merge_entries(std::array{copy_entries(part, list_entries(part)), entries}));
}

bool extends_last_part(const RoundingRun& run, const RoundingProgress& progress) {
  return run.end <= progress.horizon && progress.horizon <= run.last_end;
}

/// On the CPU: the part's positions, with those of the run after each head's.
at::Tensor positions_with_run(CachePart& part, const RoundingRun& run) {
  at::Tensor all = at::empty({part.entries() + part.heads() * (run.end - run.first)}, at::kInt);
  const auto* const earlier = part.host_positions().const_data_ptr<int32_t>();
  auto* next = all.data_ptr<int32_t>();
  for (const ops::Segment& head : part.segments()) {
    next = std::copy_n(earlier + head.offset, head.length, next);
    for (int64_t position = run.first; position < run.end; ++position) *next++ = static_cast<int32_t>(position);
  }
  return all;
}

}  // namespace

bool LayerCache::can_extend_from_tail(const RoundingRun& run) const {
  const auto reaches_run = [&](const SealedPart& part) { return part.rows.coverage().end > run.first; };
  return extends_last_part(run, progress_) && std::ranges::none_of(sealed_, reaches_run) &&
         tail_.coverage().end - run.first <= tail_.coverage().unbroken_tail &&
         tail_.columns() == rounded_.back().columns();
}

/// Generation does this in each layer of each sequence every few dozen tokens, so it is four launches and no wait.
void LayerCache::extend_from_tail(const RoundingRun& run) {
  CachePart& part = rounded_.back();
  const int64_t heads = tail_.heads();
  const int64_t count = run.end - run.first;
  const int64_t newest = tail_.coverage().end - run.end;
  const int64_t rows = part.entries() + heads * count;
  if (!meter_->affords(rows * part.row_bytes() + (tail_.entries() - heads * count) * tail_.row_bytes() +
                       calibration_bytes(heads, run.key_format.dim))) {
    return;
  }

  std::vector<int64_t> lengths = part.lengths();
  for (int64_t& length : lengths) length += count;
  const std::vector<ops::Segment> longer = packed_segments(lengths);
  std::vector<ops::Segment> sources;
  std::vector<ops::Segment> places;
  for (int64_t h = 0; h < heads; ++h) {
    sources.push_back({tail_.segments()[h].end() - newest - count, count});
    places.push_back({longer[h].end() - count, count});
  }
  std::vector<at::Tensor> planes = ops::empty_planes(part.planes(), rows);
  planes[CachePart::positions] = positions_with_run(part, run);
  std::vector<ops::RowCopy> copies;
  for (size_t p = 0; p < planes.size(); ++p) {
    for (int64_t h = 0; h < heads && p != CachePart::positions; ++h) {
      copies.push_back({&part.plane(p), part.segments()[h], &planes[p], longer[h].offset});
      if (p >= CachePart::first_column) copies.push_back({&tail_.plane(p), sources[h], &planes[p], places[h].offset});
    }
  }
  ops::copy_rows(copies);
  for (const size_t p : {CachePart::keys, CachePart::values}) {
    const bool are_keys = p == CachePart::keys;
    ops::encode_heads(
        {tail_.plane(p), sources, *part.calibration(), are_keys, are_keys ? part.format() : part.value_format()},
        planes[p], places);
  }
  part.cover_until(run.end);
  part.replace(std::move(planes), part.columns(), lengths);
  tail_.cut_out(count, newest);
  progress_.until = run.end;
}

void LayerCache::add_rounded(CachePart part) {
  part.seal();
  part.host_positions();  // So that no later step has to wait for them.
  rounded_.push_back(std::move(part));
}

void LayerCache::round(const RoundingRun& run) {
  if (can_extend_from_tail(run)) return extend_from_tail(run);
  std::vector<ExactSource> sources{{&tail_, list_entries(tail_)}};
  for (auto& [rows, hold] : sealed_) {
    if (hold != Hold::fixed && rows.coverage().end > run.first) sources.push_back({&rows, list_entries(rows)});
  }
  int64_t count = 0;
  int64_t left_bytes = 0;
  int64_t columns = 0;
  for (const auto& [part, list] : sources) {
    const auto own = list.between(run.first, run.end).sum().item<int64_t>();
    count += own;
    left_bytes += (list.size() - own) * part->row_bytes();
    columns = std::max(columns, std::ssize(part->columns()));
  }

  const int64_t heads = tail_.heads();
  const bool extends = extends_last_part(run, progress_);
  if (count == 0) progress_.until = run.end;
  if (count < (extends ? 1 : least_calibrated_entries * heads)) return;
  const int64_t tokens = run.end - run.first;
  const int64_t most_blocks = (tokens + calibrated_tokens - 1) / calibrated_tokens;
  const int64_t blocks = extends ? 1 : std::clamp<int64_t>(count / heads / least_block_entries, 1, most_blocks);
  const int64_t rows = count + (extends ? rounded_.back().entries() : 0);
  // Near a limit, going on with exact entries is better than failing here.
  if (!meter_->affords(rows * bytes_per_entry(run.key_format, run.value_format, columns) + left_bytes +
                       blocks * calibration_bytes(heads, run.key_format.dim))) {
    return;
  }

  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = run.first + tokens * block / blocks;
    const int64_t end = run.first + tokens * (block + 1) / blocks;
    std::vector<Entries> pieces;
    for (const auto& [part, list] : sources)
      pieces.push_back(decode_entries(*part, list.where(list.between(first, end)), tail_.format()));
    const Entries plain = merge_entries(pieces);
    if (plain.ids.size(0) == 0) continue;
    if (!extends) {
      progress_.horizon = blocks > 1 ? end : horizon_for(run);
      meter_->admit(calibration_bytes(heads, run.key_format.dim));
      auto calibration =
          std::make_shared<const at::Tensor>(calibration_for(plain, heads, run, progress_.horizon - end));
      add_rounded(empty_rounded(std::move(calibration), run.key_format, run.value_format, first));
    }
    extend_rounded(rounded_.back(), plain, end);
  }
  for (const auto& [part, list] : sources) {
    const EntryList left = list.where(~list.between(run.first, run.end));
    if (left.size() < list.size()) refill(*part, copy_entries(*part, left));
  }
  progress_.until = run.end;
}

CachePart LayerCache::empty_rounded(std::shared_ptr<const at::Tensor> calibration, RowFormat key_format,
                                    RowFormat value_format, int64_t first) const {
  const at::Device device = tail_.device();
  CachePart part(key_format,
                 {ops::empty_rows(0, key_format, device), ops::empty_rows(0, value_format, device),
                  at::empty({0}, at::TensorOptions(device).dtype(at::kInt))},
                 {}, std::vector<int64_t>(tail_.heads()), {.first = first, .end = first}, *meter_);
  part.set_calibration(std::move(calibration), value_format);
  return part;
}

}  // namespace kvpress::detail
