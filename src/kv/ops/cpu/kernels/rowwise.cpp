#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/rowwise.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// Waking the other threads costs more than a decode step's few rows.
void for_tokens(const Vectors& vectors, int threads, const auto& work) {
  in_shares(vectors.tokens, vectors.tokens > 16 ? threads : 1, [&](int64_t begin, int64_t end, int) HWY_ATTR {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t head = 0; head < vectors.heads; ++head) work(token, head);
    }
  });
}

void run_rms_norm(const Vectors& input, const Vectors& output, const float* weight, float epsilon, int threads) {
  for_tokens(input, threads, [&](int64_t token, int64_t head) HWY_ATTR {
    const float* const from = input.at(token, head);
    float* const to = output.at(token, head);
    Vector squares = hn::Zero(df);
    for_vectors(input.dim, [&](int64_t i, int64_t count) KVPRESS_INLINE {
      const Vector x = load(df, from + i, count);
      squares = hn::MulAdd(x, x, squares);
    });
    const Vector factor =
        hn::Set(df, 1 / std::sqrt(hn::ReduceSum(df, squares) / static_cast<float>(input.dim) + epsilon));
    for_vectors(input.dim, [&](int64_t i, int64_t count) KVPRESS_INLINE {
      store(hn::Mul(hn::Mul(load(df, from + i, count), factor), load(df, weight + i, count)), df, to + i, count);
    });
  });
}

void run_rotate(const Vectors& heads, const float* cos, const float* sin, int64_t pairs, int threads) {
  for_tokens(heads, threads, [&](int64_t token, int64_t head) HWY_ATTR {
    float* const vector = heads.at(token, head);
    for_vectors(pairs, [&](int64_t i, int64_t count) KVPRESS_INLINE {
      const Vector c = load(df, cos + token * pairs + i, count);
      const Vector s = load(df, sin + token * pairs + i, count);
      const Vector first = load(df, vector + i, count);
      const Vector second = load(df, vector + pairs + i, count);
      store(hn::NegMulAdd(second, s, hn::Mul(first, c)), df, vector + i, count);
      store(hn::MulAdd(first, s, hn::Mul(second, c)), df, vector + pairs + i, count);
    });
  });
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_rms_norm);
HWY_EXPORT(run_rotate);

void rms_norm(const Vectors& input, const Vectors& output, const float* weight, float epsilon, int threads) {
  HWY_DYNAMIC_DISPATCH(run_rms_norm)(input, output, weight, epsilon, threads);
}

void rotate(const Vectors& heads, const float* cos, const float* sin, int64_t pairs, int threads) {
  HWY_DYNAMIC_DISPATCH(run_rotate)(heads, cos, sin, pairs, threads);
}

}  // namespace kvpress::ops::cpu
#endif
