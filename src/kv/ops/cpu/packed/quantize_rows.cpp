#include "ops/cpu/packed/code_block.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/packed/quantize_rows.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/packed/weights-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// One block of `lanes` rows, each in a lane, and the levels from −zero to zero − 1 that it is rounded to.
class BlockRounder {
 public:
  /// `values` is [block_channels, panel_rows].
  BlockRounder(const float* values, int64_t zero) : values_(values), zero_(static_cast<float>(zero)) {}

  /// The plain choice puts the largest weight on the lowest level. This tries scales around that one, fits each to the
  /// levels that it gives by least squares, and takes the one with the least error. An error counts by its weight's
  /// magnitude: otherwise the fit clips the largest weights, which matter most.
  Vector best_scale() const {
    constexpr int trials_each_way = 7;
    const float step = zero_ > 8 ? 0.5F : 0.2F;
    const Vector peak = signed_peak();
    Vector best = hn::Zero(df);
    Vector most_explained = hn::Zero(df);
    for (int trial = -trials_each_way; trial <= trials_each_way; ++trial) {
      const Vector inverse = inverse_of(hn::Div(peak, hn::Set(df, step * static_cast<float>(trial) - zero_)));
      Vector products = hn::Zero(df);
      Vector squares = hn::Zero(df);
      for (int64_t channel = 0; channel < block_channels; ++channel) {
        const Vector own = level(channel, inverse);
        const Vector weighted = hn::Mul(own, hn::Abs(value(channel)));
        products = hn::MulAdd(weighted, value(channel), products);
        squares = hn::MulAdd(weighted, own, squares);
      }
      const Vector scale = hn::Mul(products, inverse_of(squares));
      const Vector explained = hn::Mul(scale, products);
      best = hn::IfThenElse(hn::Gt(explained, most_explained), scale, best);
      most_explained = hn::Max(explained, most_explained);
    }
    return best;
  }

  Words quad(int64_t index, Vector scale) const {
    Words codes = hn::Zero(du);
    for (int byte = 0; byte < 4; ++byte) {
      const Vector code = hn::Add(level(4 * index + byte, inverse_of(scale)), hn::Set(df, zero_));
      codes = hn::Or(codes, hn::ShiftLeftSame(hn::BitCast(du, hn::NearestInt(code)), 8 * byte));
    }
    return codes;
  }

  /// Whether all are numbers that a float16 scale can reach.
  bool is_in_range() const {
    auto fit = hn::FirstN(df, lanes);
    for (int64_t channel = 0; channel < block_channels; ++channel)
      fit = hn::And(fit, hn::Le(hn::Abs(value(channel)), hn::Set(df, 65504)));
    return hn::AllTrue(df, fit);
  }

 private:
  static Vector inverse_of(Vector x) {
    return hn::IfThenElseZero(hn::Gt(hn::Abs(x), hn::Set(df, 1e-30F)), hn::Div(hn::Set(df, 1), x));
  }

  Vector value(int64_t channel) const { return hn::Load(df, values_ + channel * panel_rows); }

  Vector level(int64_t channel, Vector inverse) const {
    return hn::Clamp(hn::Round(hn::Mul(value(channel), inverse)), hn::Set(df, -zero_), hn::Set(df, zero_ - 1));
  }

  Vector signed_peak() const {
    Vector peak = hn::Zero(df);
    for (int64_t channel = 0; channel < block_channels; ++channel)
      peak = hn::IfThenElse(hn::Gt(hn::Abs(value(channel)), hn::Abs(peak)), value(channel), peak);
    return peak;
  }

  const float* values_;
  float zero_;
};

/// `values` is [block_channels, panel_rows].
bool quantize_block(const float* values, const WeightLayout& layout, std::byte* span) {
  constexpr hn::Rebind<hwy::float16_t, FloatTag> halves;
  CodeBlock codes;
  for (int64_t row = 0; row < panel_rows; row += lanes) {
    const BlockRounder rounder(values + row, layout.zero);
    if (!rounder.is_in_range()) return false;
    const auto stored = hn::DemoteTo(halves, rounder.best_scale());
    hn::StoreU(stored, halves, reinterpret_cast<hwy::float16_t*>(span) + row);
    for (int64_t quad = 0; quad < block_quads; ++quad)
      hn::StoreU(rounder.quad(quad, hn::PromoteTo(df, stored)), du, codes.quads[quad].data() + row);
  }
  std::byte* const block = span + layout.block_offset(0);
  layout.bits == 8 ? codes.write_to<8>(block) : codes.write_to<4>(block);
  return true;
}

bool quantize_panel(const float* all_rows, const Panels& target, int64_t index) {
  const WeightLayout layout = layout_of(target.type);
  const int64_t rows = std::min(panel_rows, target.rows - index * panel_rows);
  std::byte* span = target.panel(index);
  for (int64_t column = 0; column < target.columns; column += block_channels, span += layout.span_bytes()) {
    HWY_ALIGN float values[block_channels * panel_rows] = {};
    const int64_t channels = std::min(block_channels, target.columns - column);
    for (int64_t row = 0; row < rows; ++row) {
      const float* const own = all_rows + (index * panel_rows + row) * target.columns + column;
      for (int64_t c = 0; c < channels; ++c) values[c * panel_rows + row] = own[c];
    }
    if (!quantize_block(values, layout, span)) return false;
  }
  return true;
}

bool run_quantize_rows(const float* rows, const Panels& target, int threads) {
  std::atomic<bool> all_fit = true;
  in_turns(target.count(), threads, [&](int64_t index, int) HWY_ATTR {
    if (!quantize_panel(rows, target, index)) all_fit = false;
  });
  return all_fit;
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_quantize_rows);

bool quantize_rows(const float* rows, const Panels& target, int threads) {
  return HWY_DYNAMIC_DISPATCH(run_quantize_rows)(rows, target, threads);
}

}  // namespace kvpress::ops::cpu
#endif
