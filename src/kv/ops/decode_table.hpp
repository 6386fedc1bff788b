#pragma once

#include <kvpress/ops/cached_heads.hpp>
#include <kvpress/ops/detail/rowwise.hpp>
#include <vector>

namespace kvpress::ops {

/// Tells a GPU where the heads of some sealed parts lie. It stays there, and holds for as long as their planes do.
struct PartList {
  struct Head {
    int32_t first_run = 0;
    int32_t runs = 0;
    int32_t tiles = 0;
  };

  at::Tensor runs;          ///< On the device
  std::vector<Head> heads;  ///< Empty if there are no parts
};

/// One sequence's cache in one layer, before it takes one more token.
struct DecodingSequence {
  CachedHeads tail;  ///< Of a floating type, with room for a row after each head
  const PartList* sealed;
  std::span<const at::Tensor> columns;  ///< The tail's, in which the new entry gets 0
  int64_t position = 0;
};

/// Tells a GPU where the heads of a whole batch lie, for a step of one token a sequence. The launches of append() and
/// attend() depend on nothing in it, so a graph of them can be replayed over the next step's table.
class DecodeTable {
 public:
  struct Shape {
    at::Device device = at::kCPU;
    int64_t layers = 0;
    int64_t heads = 0;
    int64_t group = 0;
    int64_t dim = 0;
  };

  virtual ~DecodeTable() = default;

  // Planning, on the host: start(), add_layer() for each, and upload().
  virtual void start(const Shape& shape) = 0;
  virtual void add_layer(std::span<const DecodingSequence> sequences, int64_t sliding_window) = 0;
  /// Returns whether it had to move to new memory, which outdates every graph.
  virtual bool upload() = 0;

  // The activations are [rows, heads, dim]. Rows beyond the sequences touch no cache, and attend to zeros.
  /// As detail::prepare_heads(), and then append() for each sequence.
  virtual void append(int64_t layer, const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                      const detail::HeadTransform& transform) const = 0;
  /// As attention(), over the caches with the new token.
  virtual void attend(int64_t layer, const at::Tensor& queries, double scale, const at::Tensor& output) const = 0;
};

}  // namespace kvpress::ops
