#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <atomic>
#include <cstring>

#include "ops/backend.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops::cpu {
namespace {

/// No score has this key, so it can mark a survivor and take it out of later rounds at once.
constexpr uint32_t chosen = 0;

std::vector<int64_t> packed_starts(Heads heads) {
  std::vector<int64_t> starts{0};
  for (const Segment& head : heads) starts.push_back(starts.back() + head.length);
  return starts;
}

void for_heads(Heads heads, const auto& work) {
  const int64_t grain = total_length(heads) < 2048 ? std::ssize(heads) : 1;
  at::parallel_for(0, std::ssize(heads), grain, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) work(head);
  });
}

/// The outcome of a TopK, as keys that are `chosen` or not.
class Choice {
 public:
  explicit Choice(const TopK& top) : starts_(packed_starts(top.heads)), keys_(starts_.back()) {
    const auto* const scores = top.scores.const_data_ptr<float>();
    for_heads(top.heads, [&](int64_t h) {
      if (order_keys({scores + starts_[h], head(h).size()}, head(h).data())) nan_found_ = true;
      meet_quota(head(h), top.quotas[h]);
    });
    if (top.shared > 0) share_out(top);
  }

  bool keeps(int64_t entry) const { return keys_[entry] == chosen; }
  at::Tensor nan_found() const { return at::full({1}, nan_found_ ? 1 : 0, at::kLong); }

 private:
  std::span<uint32_t> head(int64_t h) { return std::span(keys_).subspan(starts_[h], starts_[h + 1] - starts_[h]); }

  static void meet_quota(std::span<uint32_t> keys, const Quota& quota) {
    std::ranges::fill(keys.first(quota.first), chosen);
    std::ranges::fill(keys.last(quota.last), chosen);
    if (quota.best == 0) return;
    auto [cut, ties] = find_cut(keys, quota.best);
    for (auto key = keys.rbegin(); ties > 0; ++key) {
      if (*key != cut) continue;
      *key = chosen;
      --ties;
    }
    for (uint32_t& key : keys) key = key > cut ? chosen : key;
  }

  void share_out(const TopK& top) {
    const auto [cut, ties] = find_cut(keys_, top.shared);
    const auto* const positions = top.positions.const_data_ptr<int32_t>();
    std::vector<std::pair<int32_t, int64_t>> tied;  // position, entry: later entries are in later heads
    for (int64_t h = 0; h < std::ssize(top.heads); ++h) {
      for (int64_t entry = starts_[h]; entry < starts_[h + 1]; ++entry) {
        if (keys_[entry] == cut) tied.emplace_back(positions[top.heads[h].offset + entry - starts_[h]], entry);
        keys_[entry] = keys_[entry] > cut ? chosen : keys_[entry];
      }
    }
    std::ranges::nth_element(tied, tied.begin() + ties - 1, std::greater());
    for (int64_t i = 0; i < ties; ++i) keys_[tied[i].second] = chosen;
  }

  std::vector<int64_t> starts_;
  std::vector<uint32_t> keys_;
  std::atomic<bool> nan_found_ = false;
};

/// The rows of the entries that `keeps` accepts, and their number in each head.
std::pair<std::vector<int64_t>, at::Tensor> list_survivors(Heads heads, const auto& keeps) {
  std::vector<int64_t> rows(total_length(heads) + 1);
  at::Tensor counts = empty({std::ssize(heads)}, at::kLong);
  auto* count = counts.data_ptr<int64_t>();
  int64_t kept = 0;
  int64_t entry = 0;
  for (const Segment& head : heads) {
    const int64_t before = kept;
    for (int64_t row = head.offset; row < head.end(); ++row) {
      rows[kept] = row;  // Without a branch, which would be mispredicted half the time.
      kept += keeps(entry++) ? 1 : 0;
    }
    *count++ = kept - before;
  }
  rows.resize(kept);
  return {std::move(rows), counts};
}

void gather_rows(const at::Tensor& from, std::span<const int64_t> rows, const at::Tensor& to, int64_t first_row) {
  constexpr size_t ahead = 8;
  const int64_t size = row_bytes(from);
  const std::byte* const source = bytes(from);
  std::byte* target = bytes(to) + first_row * size;
  for (size_t i = 0; i < rows.size(); ++i, target += size) {
    if (size == 4) {
      std::memcpy(target, source + rows[i] * 4, 4);
      continue;
    }
    const std::byte* const later = source + rows[std::min(i + ahead, rows.size() - 1)] * size;
    for (int64_t line = 0; line < size; line += 64) __builtin_prefetch(later + line);
    std::memcpy(target, source + rows[i] * size, size);
  }
}

Compacted compact_where(Planes planes, Heads heads, int64_t slack, const auto& keeps) {
  const auto survivors = list_survivors(heads, keeps);
  const std::span<const int64_t> rows = survivors.first;
  Compacted result{empty_planes(planes, std::ssize(rows) + std::ssize(heads) * slack), survivors.second, {}};
  const auto* const counts = result.counts.template const_data_ptr<int64_t>();
  // Threads share the survivors, not the heads, whose sizes may differ widely.
  at::parallel_for(0, std::ssize(rows), 512, [&](int64_t begin, int64_t end) {
    for (int64_t h = 0, start = 0; h < std::ssize(heads); start += counts[h++]) {
      const int64_t first = std::max(begin, start);
      const int64_t count = std::min(end, start + counts[h]) - first;
      for (size_t p = 0; count > 0 && p < planes.size(); ++p) {
        gather_rows(planes[p], rows.subspan(first, count), result.planes[p], first + h * slack);
      }
    }
  });
  return result;
}

}  // namespace

Selected select(const TopK& top) {
  const Choice choice(top);
  const at::Tensor keep = empty(top.scores.sizes(), at::kBool);
  auto* const flags = keep.data_ptr<bool>();
  const auto mark = [&](int64_t entry) { return flags[entry] = choice.keeps(entry); };
  return {keep, list_survivors(top.heads, mark).second, choice.nan_found()};
}

Compacted compact(Planes planes, Heads heads, const at::Tensor& keep, int64_t slack) {
  return compact_where(planes, heads, slack,
                       [flags = keep.const_data_ptr<bool>()](int64_t entry) { return flags[entry]; });
}

Compacted select_and_compact(Planes planes, const TopK& top, int64_t slack) {
  const Choice choice(top);
  Compacted result = compact_where(planes, top.heads, slack, [&](int64_t entry) { return choice.keeps(entry); });
  result.nan_found = choice.nan_found();
  return result;
}

}  // namespace kvpress::ops::cpu
