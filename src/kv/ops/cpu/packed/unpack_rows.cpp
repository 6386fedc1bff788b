#include "ops/cpu/packed/code_block.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/packed/unpack_rows.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/packed/weights-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// `output` gets a block of `panel` as [block_channels, panel_rows].
template <WeightType Type>
HWY_NOINLINE void unpack_block(const std::byte* panel, int64_t index, float* output) {
  static constexpr WeightLayout layout = layout_of(Type);
  const std::byte* const span = panel + index / layout.blocks() * layout.span_bytes();
  const int64_t in_span = index % layout.blocks();
  const std::byte* const block = span + layout.block_offset(in_span);
  for (int64_t row = 0; row < panel_rows; row += lanes) {
    if constexpr (layout.is_quantized()) {
      Words quads[block_quads];
      unrolled<block_quads>(
          [&](auto quad) KVPRESS_INLINE { quads[quad] = quad_of<layout.bits, decltype(quad)::value>(block, row); });
      for (int channel = 0; channel < block_channels; ++channel) {
        const GroupTerms terms = terms_of<Type>(span, (in_span * block_channels + channel) / layout.group, row);
        const Words code = hn::And(hn::ShiftRightSame(quads[channel / 4], channel % 4 * 8), hn::Set(du, 255));
        hn::Store(hn::MulSub(hn::ConvertTo(df, hn::BitCast(di, code)), terms.scale, terms.offset), df,
                  output + channel * panel_rows + row);
      }
    } else {
      for (int64_t channel = 0; channel < block_channels; ++channel)
        hn::Store(float_weights<Type>(block, channel, row), df, output + channel * panel_rows + row);
    }
  }
}

void run_unpack_rows(const Panels& matrix, int64_t first, int64_t count, float* output) {
  HWY_ALIGN float block[block_channels * panel_rows];
  for (int64_t panel = first / panel_rows; panel * panel_rows < first + count; ++panel) {
    const int64_t begin = std::max(first, panel * panel_rows);
    const int64_t end = std::min(first + count, (panel + 1) * panel_rows);
    for (int64_t column = 0; column < matrix.columns; column += block_channels) {
      with_weight_type(matrix.type, [&](auto type) HWY_ATTR {
        unpack_block<decltype(type)::value>(matrix.panel(panel), column / block_channels, block);
      });
      const int64_t channels = std::min(block_channels, matrix.columns - column);
      for (int64_t row = begin; row < end; ++row) {
        float* const own = output + (row - first) * matrix.columns + column;
        for (int64_t c = 0; c < channels; ++c) own[c] = block[c * panel_rows + row % panel_rows];
      }
    }
  }
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_unpack_rows);

void unpack_rows(const Panels& matrix, int64_t first, int64_t count, float* output) {
  HWY_DYNAMIC_DISPATCH(run_unpack_rows)(matrix, first, count, output);
}

}  // namespace kvpress::ops::cpu
#endif
