// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_FINISH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_FINISH_INL
#undef KVPRESS_FINISH_INL
#else
#define KVPRESS_FINISH_INL
#endif

#include "ops/cpu/kernels/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

/// Both activations are x × sigmoid(something).
HWY_INLINE Vector activate(Vector x, Gate gate) {
  Vector slope = hn::Set(df, 1);
  if (gate == Gate::gelu_tanh) slope = hn::MulAdd(hn::Mul(x, x), hn::Set(df, 0.0713548163F), hn::Set(df, 1.59576912F));
  const Vector exponent = hn::Min(hn::Mul(hn::Mul(x, slope), hn::Set(df, -log2_e)), hn::Set(df, 126));
  return hn::Div(x, hn::Add(hn::Set(df, 1), power_of_two(exponent)));
}

/// One token's sums for `count` rows from `first_row` on. With a gate, there are two products, whose sums lie `stride`
/// apart. Each is padded to whole vectors.
struct RowSums {
  const float* sums;
  int64_t stride;
  int64_t first_row;
  int64_t count;
};

/// Applies the products' biases and the job's gate, and writes the result to `output`.
template <class Product>
HWY_INLINE void finish_rows(const LinearJobOf<Product>& job, const Product* products, RowSums rows, float* output) {
  for_vectors(rows.count, [&](int64_t i, int64_t count) KVPRESS_INLINE {
    const auto biased = [&](int64_t product) KVPRESS_INLINE {
      const float* const bias = products[product].bias;
      const Vector sum = hn::LoadU(df, rows.sums + product * rows.stride + i);
      return bias != nullptr ? hn::Add(sum, load(df, bias + rows.first_row + i, count)) : sum;
    };
    Vector result = job.gate == Gate::none ? biased(0) : hn::Mul(activate(biased(0), job.gate), biased(1));
    if (job.accumulate) result = hn::Add(result, load(df, output + i, count));
    store(result, df, output + i, count);
  });
}

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
