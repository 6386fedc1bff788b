#pragma once

#include "auto/head_stack.hpp"

// All layers and heads compete for the bytes.
namespace kvpress::fitting {

constexpr RowType wide_type = RowType::int8;

/// How the entries that matter less are stored.
struct Narrowing {
  RowType type = RowType::int4;
  double loss = 1.0 / 64;  ///< About what it loses of an entry, as a share of what evicting that does
};

/// What becomes of one stack's packed entries. Each is [entries], bool, on the CPU.
struct Allotment {
  at::Tensor stays;
  at::Tensor is_wide;  ///< Of those that stay, the ones that matter enough for wide_type. The others are narrow.
};

/// The best use of `bytes`, for each of `stacks`. `scores` are packed: about the square of what the outputs would
/// change by without each entry. A sink has infinity, and takes none of the bytes.
std::vector<Allotment> allot(std::span<const HeadStack> stacks, std::span<const at::Tensor> scores, int64_t bytes,
                             Narrowing narrowing);

}  // namespace kvpress::fitting
