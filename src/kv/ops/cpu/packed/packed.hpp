#pragma once

#include "ops/cpu/kernels/kernels.hpp"
#include "ops/weight_type.hpp"

// The CPU kernels for matrices in the layout of weight_type.hpp. Their fronts have checked every size.
namespace kvpress::ops::cpu {

struct Panels {
  std::byte* data = nullptr;
  WeightType type = WeightType::float32;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t count() const { return (rows + panel_rows - 1) / panel_rows; }
  int64_t panel_bytes() const { return layout_of(type).panel_bytes(columns); }
  std::byte* panel(int64_t index) const { return data + index * panel_bytes(); }
};

/// `rows` are of the target's type, as a checkpoint stores them: floats, or GGUF's blocks.
void pack_rows(const std::byte* rows, const Panels& target, int threads);
/// Rounds float32 `rows` to the target's type, q8_0 or q4_0. Returns false if a number is beyond that type.
bool quantize_rows(const float* rows, const Panels& target, int threads);
/// `output` gets `count` rows, from `first` on, as [count, columns].
void unpack_rows(const Panels& matrix, int64_t first, int64_t count, float* output);

struct PackedProduct {
  Panels weight;
  const float* bias = nullptr;
};

void packed_linear(const LinearJobOf<PackedProduct>& job);

}  // namespace kvpress::ops::cpu
