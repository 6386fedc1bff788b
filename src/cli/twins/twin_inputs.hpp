#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>
#include <random>

#include "cli/twins/twin_checks.hpp"
#include "core/fail.hpp"

// What the comparisons of kernels and twins share.
namespace kvpress::ops {

using kvpress::detail::fail;

constexpr std::array floating_types{at::kFloat, at::kBFloat16, at::kHalf};

/// Heads with `room` rows and more after each, and random contents for them.
class Inputs {
 public:
  Inputs(uint64_t seed, const std::vector<int64_t>& lengths, int64_t room = 0)
      : random_(seed), generator_(at::detail::createCPUGenerator(seed)) {
    for (const int64_t length : lengths) {
      heads.push_back({rows + up_to(3), length});
      rows = heads.back().end() + room;
    }
  }

  int64_t up_to(int64_t most) { return static_cast<int64_t>(random_() % (most + 1)); }
  at::Tensor normal(at::IntArrayRef shape) { return at::randn(shape, generator_, at::kFloat); }

  at::Tensor scores(at::IntArrayRef shape, int64_t kind) {
    if (kind % 3 == 0) return normal(shape);
    if (kind % 3 == 1) return at::ones(shape);
    const at::Tensor few =
        at::tensor({-INFINITY, -1.5F, -0.0F, 0.0F, 1e-40F, 2.0F, std::nextafter(2.0F, 3.0F), INFINITY});
    return few.take(at::randint(few.size(0), shape, generator_, at::kLong));
  }

  at::Tensor plane(int64_t dim, at::ScalarType type) {
    const at::Tensor all = at::full({rows, dim}, NAN);
    for (const Segment& head : heads) all.narrow(0, head.offset, head.length).copy_(normal({head.length, dim}));
    return all.to(type);
  }

  at::Tensor positions() {
    at::Tensor all = at::zeros({rows}, at::kInt);
    for (const Segment& head : heads)
      all.narrow(0, head.offset, head.length).copy_(at::randint(1, 3, {head.length}, generator_, at::kLong).cumsum(0));
    return all;
  }

  CachedHeads cache(int64_t dim, at::ScalarType type) {
    return {plane(dim, type), plane(dim, type), positions(), heads, {row_type(type), dim}};
  }

  /// With rows of 16, 4 and 2 bytes' alignment.
  std::vector<at::Tensor> planes() {
    return {plane(24, at::kBFloat16), plane(3, at::kFloat), plane(5, at::kHalf), positions()};
  }

  std::vector<Segment> heads;
  int64_t rows = 0;

 private:
  std::mt19937_64 random_;
  at::Generator generator_;
};

/// Always a copy, as kernels and twins may write to what they are given.
inline at::Tensor on(at::Device device, const at::Tensor& tensor) {
  return tensor.defined() ? tensor.to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true) : tensor;
}

inline CachedHeads on(at::Device device, CachedHeads cache) {
  for (at::Tensor* const plane : {&cache.keys, &cache.values, &cache.positions, &cache.bias, &cache.calibration})
    *plane = on(device, *plane);
  return cache;
}

template <class Thing>
std::vector<Thing> on(at::Device device, std::vector<Thing> things) {
  for (Thing& thing : things) thing = on(device, thing);
  return things;
}

inline void require_equal(const at::Tensor& got, const at::Tensor& expected, std::string_view what) {
  const auto bits = [](const at::Tensor& tensor) { return tensor.cpu().contiguous().flatten().view(at::kByte); };
  if (got.sizes() != expected.sizes() || (got.numel() > 0 && !bits(got).equal(bits(expected)))) {
    fail<Error>("{} differ from the twin's", what);
  }
}

inline void require_same_rows(const std::vector<at::Tensor>& got, const std::vector<at::Tensor>& expected,
                              Heads heads) {
  for (size_t p = 0; p < expected.size(); ++p) {
    for (const Segment& head : heads) {
      require_equal(got[p].narrow(0, head.offset, head.length), expected[p].narrow(0, head.offset, head.length),
                    "the rows");
    }
  }
}

/// With bfloat16 operands, the kernels may round the other side to bfloat16 too.
inline void require_near_twin(const std::function<at::Tensor()>& compute, bool may_round, std::string_view what) {
  const auto under = [&](Kernels kernels) {
    const KernelScope scope(kernels);
    return compute();
  };
  const at::Tensor expected = under(Kernels::reference);
  const auto error = ((under(Kernels::tuned) - expected).norm() / expected.norm()).item<double>();
  if (!(error < (may_round ? 0x1p-7 : 1e-5))) fail<Error>("{} is off by a relative {}", what, error);
}

}  // namespace kvpress::ops
