// The machine's ceilings over all cores, with its widest vectors: read bandwidth and the float32 multiply-add rate.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <vector>

namespace {

using Vector = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr double lanes = static_cast<double>(sizeof(Vector)) / sizeof(float);

/// The best of several rounds. `work` returns something that depends on all it did.
double best_seconds(const auto& work) {
  double best = 1e9;
  for (int round = 0; round < 7; ++round) {
    const double start = omp_get_wtime();
    float result = 0;
#pragma omp parallel reduction(+ : result)
    result += work();
    if (result > 0) best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

template <size_t Count>
float total(const std::array<Vector, Count>& vectors) {
  Vector sum{};
  for (const Vector& vector : vectors) sum += vector;
  float all = 0;
  for (int lane = 0; lane < static_cast<int>(lanes); ++lane) all += sum[lane];
  return all;
}

}  // namespace

int main() {
  const std::vector<Vector> data((size_t{1} << 30) / sizeof(Vector), Vector{} + 1);
  const double read_seconds = best_seconds([&] {
    std::array<Vector, 4> sums{};
    const size_t stream = data.size() / omp_get_num_threads() / sums.size();
    const Vector* const own = data.data() + stream * sums.size() * omp_get_thread_num();
    for (size_t i = 0; i < stream; ++i) {
      for (size_t s = 0; s < sums.size(); ++s) sums[s] += own[s * stream + i];
    }
    return total(sums);
  });

  constexpr int steps = 40'000'000;
  constexpr size_t chains = 12;
  const double compute_seconds = best_seconds([&] {
    std::array<Vector, chains> sums{};
    for (size_t s = 0; s < chains; ++s) sums[s] += static_cast<float>(s);
    const Vector addend = data[0];
    for (int i = 0; i < steps; ++i) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * 0.999F + addend;
    }
    return total(sums);
  });
  std::printf("{\"read_gb_s\": %.1f, \"gflop_s\": %.1f}\n", 0x1p30 / read_seconds / 1e9,
              2 * lanes * chains * steps * omp_get_max_threads() / compute_seconds / 1e9);
}
