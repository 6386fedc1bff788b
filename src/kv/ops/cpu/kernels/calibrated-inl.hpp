// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_CALIBRATED_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_CALIBRATED_INL
#undef KVPRESS_CALIBRATED_INL
#else
#define KVPRESS_CALIBRATED_INL
#endif

#include <cmath>

#include "ops/cpu/kernels/simd-inl.hpp"
#include "ops/levels.hpp"

// Reading the calibrated layout, and undoing a calibration.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

/// The codes of `lanes` channels, one in each lane.
template <int Bits>
HWY_INLINE hn::Vec<decltype(du)> narrow_codes(const std::byte* row, uint64_t channel) {
  // Eight codes fill `Bits` bytes. What a word takes beyond the row's last code is still the row's scale.
  const auto word_from = [&](uint64_t first) KVPRESS_INLINE {
    uint32_t word = 0;
    std::memcpy(&word, row + first / 8 * Bits, sizeof(word));
    return hn::Set(du, lanes < 8 ? word >> (first % 8 * Bits) : word);
  };
  alignas(64) static constexpr auto shifts = [] {
    std::array<uint32_t, lanes> each{};
    for (uint32_t lane = 0; lane < lanes; ++lane) each[lane] = lane % 8 * Bits;
    return each;
  }();
  auto words = word_from(channel);
  if constexpr (lanes > 8) words = hn::ConcatUpperLower(du, word_from(channel + 8), words);
  return hn::And(hn::Shr(words, hn::Load(du, shifts.data())), hn::Set(du, (1 << Bits) - 1));
}

/// A table of each code's level less `base`.
template <int Bits, class Number>
constexpr std::array<Number, 16> levels_above(int base) {
  std::array<Number, 16> table{};
  for (size_t code = 0; code < 1 << Bits; ++code) table[code] = static_cast<Number>(narrow_levels<Bits>()[code] - base);
  return table;
}

/// A reader of calibrated rows. It gives whole steps, and leaves level_step() and the row's scale to the caller, who
/// can apply them once for the row.
template <int Bits>
struct LevelReader {
  static constexpr int64_t vector_bytes = lanes * Bits / 8;

  HWY_INLINE Vector operator()(const std::byte* row, int64_t channel, int64_t /*count*/) const {
    if constexpr (Bits == 8) {
      const auto codes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), reinterpret_cast<const uint8_t*>(row) + channel);
      return hn::Sub(hn::ConvertTo(df, hn::PromoteTo(di, codes)), hn::Set(df, middle_of_eight_bits));
    } else if constexpr ((1 << Bits) <= lanes) {
      alignas(64) static constexpr auto table = levels_above<Bits, float>(0);
      return hn::TableLookupLanes(hn::Load(df, table.data()), hn::IndicesFromVec(df, narrow_codes<Bits>(row, channel)));
    } else {
      // A lane's upper bytes look up code 0, so that one must give 0.
      constexpr int lowest = narrow_levels<Bits>()[0];
      alignas(16) static constexpr auto table = levels_above<Bits, uint8_t>(lowest);
      const auto heights = hn::TableLookupBytes(hn::LoadDup128(hn::Repartition<uint8_t, FloatTag>(), table.data()),
                                                narrow_codes<Bits>(row, channel));
      return hn::Add(hn::ConvertTo(df, hn::BitCast(di, heights)), hn::Set(df, lowest));
    }
  }
};

HWY_INLINE void with_level_reader(RowFormat format, const auto& work) {
  if (format.type == RowType::int8) return work(LevelReader<8>());
  if (format.type == RowType::int4) return work(LevelReader<4>());
  if (format.type == RowType::int3) return work(LevelReader<3>());
  work(LevelReader<2>());
}

/// For any layout. What the reader gives for calibrated rows still needs their scales.
HWY_INLINE void with_unscaled_reader(RowFormat format, const auto& work) {
  format.quantized() ? with_level_reader(format, work) : with_float_reader(format, work);
}

HWY_INLINE float scale_of_row(const std::byte* row, int64_t row_bytes) {
  hwy::bfloat16_t scale;
  std::memcpy(&scale, row + row_bytes - sizeof(scale), sizeof(scale));
  return hwy::F32FromBF16(scale);
}

/// Rows of any layout as float32 [rows, dim].
inline HWY_NOINLINE void widen(const Rows rows, float* output) {
  const int64_t row_bytes = rows.format.bytes();
  const Vector step = hn::Set(df, level_step(rows.format.bits()));
  with_unscaled_reader(rows.format, [&](auto read) HWY_ATTR {
    for (int64_t index = 0; index < rows.count; ++index, output += rows.format.dim) {
      const std::byte* const row = rows.data + index * row_bytes;
      const Vector scale = hn::Set(df, rows.format.quantized() ? scale_of_row(row, row_bytes) : 1);
      for_vectors(rows.format.dim, [&](int64_t i, int64_t count) KVPRESS_INLINE {
        const Vector stored = read(row, i, count);
        store(rows.format.quantized() ? hn::Mul(hn::Mul(stored, step), scale) : stored, df, output + i, count);
      });
    }
  });
}

/// ops::hadamard() for one vector.
inline HWY_NOINLINE void hadamard_in_place(float* channels, int64_t dim) {
  const int64_t block = hadamard_block(dim);
  const Vector norm = hn::Set(df, 1 / std::sqrt(static_cast<float>(block)));
  // Each round replaces two channels by their sum and difference. The first rounds find both in one vector.
  for_vectors(dim, [&](int64_t i, int64_t count) KVPRESS_INLINE {
    Vector own = hn::Mul(load(df, channels + i, count), norm);
    HWY_UNROLL(4)
    for (int32_t distance = 1; distance < lanes; distance *= 2) {
      if (distance >= block) break;
      const auto lane = hn::Iota(di, 0);
      const Vector partner = hn::TableLookupLanes(own, hn::IndicesFromVec(df, hn::Xor(lane, hn::Set(di, distance))));
      const auto is_second = hn::RebindMask(df, hn::TestBit(lane, hn::Set(di, distance)));
      own = hn::MulAdd(own, hn::IfThenElse(is_second, hn::Set(df, -1), hn::Set(df, 1)), partner);
    }
    store(own, df, channels + i, count);
  });
  for (int64_t distance = lanes; distance < block; distance *= 2) {
    for (float* pair = channels; pair < channels + dim; pair += 2 * distance) {
      for (int64_t i = 0; i < distance; i += lanes) {
        const Vector first = hn::LoadU(df, pair + i);
        const Vector second = hn::LoadU(df, pair + distance + i);
        hn::StoreU(hn::Add(first, second), df, pair + i);
        hn::StoreU(hn::Sub(first, second), df, pair + distance + i);
      }
    }
  }
}

/// One head's calibration. Attention reads the rows as they are stored, and turns its queries and results instead.
class HeadCalibration {
 public:
  explicit HeadCalibration(const HeadPart& part) : rows_(part.calibration), dim_(part.keys.format.dim) {}

  /// Turns `query` so that its product with a stored key, plus the returned number, is that with the plain key.
  float to_stored_query(float* query) const {
    Vector centre_logit = hn::Zero(df);
    for_vectors(dim_, [&](int64_t i, int64_t count) KVPRESS_INLINE {
      const Vector plain = load(df, query + i, count);
      centre_logit = hn::MulAdd(plain, read(key_centre, i, count), centre_logit);
      store(hn::Div(plain, read(key_balance, i, count)), df, query + i, count);
    });
    hadamard_in_place(query, dim_);
    return hn::ReduceSum(df, centre_logit);
  }

  /// Turns a weighted sum of stored values, whose weights add up to `total`, into that of the plain values.
  void to_plain_sum(float* sum, float total) const {
    hadamard_in_place(sum, dim_);
    for_vectors(dim_, [&](int64_t i, int64_t count) KVPRESS_INLINE {
      store(hn::MulAdd(read(value_centre, i, count), hn::Set(df, total), load(df, sum + i, count)), df, sum + i, count);
    });
  }

 private:
  HWY_INLINE Vector read(CalibrationRow row, int64_t channel, int64_t count) const {
    return FloatReader<hwy::bfloat16_t>()(rows_ + row * dim_ * sizeof(hwy::bfloat16_t), channel, count);
  }

  const std::byte* rows_;
  int64_t dim_;
};

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
