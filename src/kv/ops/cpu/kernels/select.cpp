#include <array>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/select.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

bool run_order_keys(std::span<const float> scores, uint32_t* keys) {
  bool nan_found = false;
  for_vectors(std::ssize(scores), [&](int64_t i, int64_t count) KVPRESS_INLINE {
    const Vector score = hn::Add(load(df, scores.data() + i, count), hn::Zero(df));  // −0 becomes +0.
    const auto bits = hn::BitCast(di, score);
    const auto key = hn::Xor(bits, hn::Or(hn::BroadcastSignBit(bits), hn::SignBit(di)));
    const auto is_nan = hn::RebindMask(di, hn::IsNaN(score));
    nan_found |= !hn::AllFalse(di, is_nan);
    store(hn::BitCast(du, hn::Or(key, hn::VecFromMask(di, is_nan))), du, keys + i, count);
  });
  return nan_found;
}

Cut run_find_cut(std::span<const uint32_t> keys, int64_t k) {
  std::vector<uint32_t> candidates;
  for (const int shift : {21, 10, 0}) {
    constexpr uint32_t digits = 2048;
    std::array<uint32_t, digits> histogram{};
    for (const uint32_t key : keys) ++histogram[key >> shift & (digits - 1)];
    uint32_t digit = digits - 1;
    for (; histogram[digit] < k; --digit) k -= histogram[digit];

    // Only keys with this digit go on. Later rounds compact in place, never ahead of what they have read.
    if (candidates.empty()) candidates.resize(histogram[digit] + lanes);
    size_t size = 0;
    for_vectors(std::ssize(keys), [&](int64_t i, int64_t count) KVPRESS_INLINE {
      const auto key = load(du, keys.data() + i, count);
      const auto matches = hn::Eq(hn::And(hn::ShiftRightSame(key, shift), hn::Set(du, digits - 1)), hn::Set(du, digit));
      const auto chosen = hn::And(matches, hn::FirstN(du, count));
      hn::StoreU(hn::Compress(key, chosen), du, candidates.data() + size);
      size += hn::CountTrue(du, chosen);
    });
    keys = {candidates.data(), size};
  }
  return {keys[0], k};
}

int64_t run_index_of_highest(std::span<const float> values) {
  const int64_t whole = std::ssize(values) / lanes * lanes;
  float best = highest(values.data(), whole);
  for (const float value : values.subspan(whole)) best = std::max(best, value);
  int64_t first = 0;
  while (first < whole && hn::AllFalse(df, hn::Eq(hn::LoadU(df, &values[first]), hn::Set(df, best)))) first += lanes;
  return std::find(values.begin() + first, values.end(), best) - values.begin();
}

int64_t run_count_above(std::span<const float> scores, float bar) {
  size_t above = 0;
  for_vectors(std::ssize(scores), [&](int64_t i, int64_t count) KVPRESS_INLINE {
    above +=
        hn::CountTrue(df, hn::And(hn::Gt(load(df, scores.data() + i, count), hn::Set(df, bar)), hn::FirstN(df, count)));
  });
  return static_cast<int64_t>(above);
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_order_keys);
HWY_EXPORT(run_find_cut);
HWY_EXPORT(run_index_of_highest);
HWY_EXPORT(run_count_above);

bool order_keys(std::span<const float> scores, uint32_t* keys) {
  return HWY_DYNAMIC_DISPATCH(run_order_keys)(scores, keys);
}

Cut find_cut(std::span<const uint32_t> keys, int64_t k) { return HWY_DYNAMIC_DISPATCH(run_find_cut)(keys, k); }

int64_t index_of_highest(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(run_index_of_highest)(values); }

int64_t count_above(std::span<const float> scores, float bar) {
  return HWY_DYNAMIC_DISPATCH(run_count_above)(scores, bar);
}

}  // namespace kvpress::ops::cpu
#endif
