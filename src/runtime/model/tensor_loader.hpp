#pragma once

#include <kvpress/model/model.hpp>
#include <set>

#include "model/checkpoint.hpp"
#include "ops/matrix.hpp"

namespace kvpress::detail {

/// Hands out memory for packed matrices from large chunks, which can have huge pages. Decoding sweeps all the weights
/// for each token, which small pages slow down.
class WeightMemory {
 public:
  /// uint8, on a cache line's boundary.
  at::Tensor take(int64_t bytes);

 private:
  at::Tensor rest_;
};

/// What a matrix does, which decides how far it may be rounded.
enum class MatrixRole { inner, vocabulary, router };

/// Finds a checkpoint's tensors, checks their shapes, and brings them to the form that their device computes with.
class TensorLoader {
 public:
  /// The model has the type that the config's `info` gives. If the checkpoint has no tensors, they are drawn at random.
  TensorLoader(const Checkpoint& checkpoint, WeightFormat format) : checkpoint_(checkpoint), format_(format) {}

  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }
  /// Whether two tensors have the same type and bytes.
  bool are_same(const std::string& first, const std::string& second);
  /// Of the tensors whose names start with `prefix`, those that have not been asked for.
  std::vector<std::string> unused(const std::string& prefix) const;

  at::Tensor vector(const std::string& name, int64_t size, at::Device device, at::ScalarType type);

  struct Source {
    ops::StoredMatrix matrix;
    std::string name;

    Source part(int64_t first, int64_t count) const { return {matrix.part(first, count), name}; }
  };
  /// `shape` ends with a matrix's rows and columns. The rows of a stack of matrices follow each other.
  Source find(const std::string& name, at::IntArrayRef shape, at::Device device);

  /// Packed on the CPU. A GPU has no kernels for quantized matrices, and gets their numbers in the model's type.
  ops::Matrix matrix(const Source& source, MatrixRole role, at::Device device);
  /// For an embedding, of which only the rows in use are read. If it needs no change, it stays in the mapped file.
  ops::Matrix table(const Source& source, at::Device device);

 private:
  StoredTensor tensor(const std::string& name, at::IntArrayRef shape, at::Device device);
  at::ScalarType float_type_for(const Source& source, at::Device device) const;
  ops::WeightType type_for(const Source& source, MatrixRole role, at::Device device) const;
  ops::Matrix packed(const Source& source, ops::WeightType type, const at::Tensor& memory) const;

  const Checkpoint& checkpoint_;
  WeightFormat format_;
  bool is_quantized_ = checkpoint_.is_quantized();
  WeightMemory memory_;
  std::set<std::string> used_;
};

}  // namespace kvpress::detail
