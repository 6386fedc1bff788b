#pragma once

#include <ATen/core/Tensor.h>

#include <kvpress/core/token.hpp>
#include <optional>

#include "ops/cpu/packed/packed.hpp"

namespace kvpress::ops {

/// A matrix as a checkpoint holds it, row after row.
struct StoredMatrix {
  at::Tensor data;  ///< Floats of [rows, columns], or GGUF's blocks as uint8 [rows, bytes]
  std::optional<WeightType> blocks;
  int64_t columns = 0;

  int64_t rows() const { return data.size(0); }
  StoredMatrix part(int64_t first, int64_t count) const { return {data.narrow(0, first, count), blocks, columns}; }
};

/// For float32, bfloat16 and float16.
WeightType weight_type(at::ScalarType type);

/// One of a model's matrices: a plain tensor on any device, or panels for the CPU's kernels. Copies share the memory.
class Matrix {
 public:
  Matrix() = default;
  /// `plain` is [rows, columns], contiguous.
  explicit Matrix(at::Tensor plain) : data_(std::move(plain)) {}
  /// Panels that fill() has yet to write. `memory` is uint8, of packed_bytes().
  Matrix(at::Tensor memory, WeightType type, int64_t rows, int64_t columns);

  static int64_t packed_bytes(WeightType type, int64_t rows, int64_t columns);

  /// Packs `source` from `first_row` on, which starts a panel. Blocks must be of this matrix's type, and floats are
  /// rounded to it. Returns false if one of them is beyond a quantized type.
  bool fill(int64_t first_row, const StoredMatrix& source) const;

  bool is_packed() const { return panels_.data != nullptr; }
  int64_t rows() const { return is_packed() ? panels_.rows : data_.size(0); }
  at::Device device() const { return data_.device(); }
  /// Undefined if it is packed.
  at::Tensor plain() const { return is_packed() ? at::Tensor() : data_; }
  const cpu::Panels& panels() const { return panels_; }

  /// As a plain tensor of `type`.
  at::Tensor dense(at::ScalarType type) const;
  /// The rows that `tokens` name, as [tokens, columns] of `type`.
  at::Tensor look_up(std::span<const TokenId> tokens, at::ScalarType type) const;

 private:
  at::Tensor data_;
  cpu::Panels panels_;
};

}  // namespace kvpress::ops
