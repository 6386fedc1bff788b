#include "model/tensor_loader.hpp"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "core/fail.hpp"
#include "ops/cpu/kernels/parallel.hpp"

namespace kvpress::detail {
namespace {

using ops::cpu::round_up;

/// Gives the system `advice` on the pages that lie wholly within `tensor`.
void advise(const at::Tensor& tensor, int advice) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(tensor.data_ptr()) % page;
  if (tensor.nbytes() > skipped)
    ::madvise(static_cast<char*>(tensor.data_ptr()) + skipped, (tensor.nbytes() - skipped) / page * page, advice);
}

/// What has been copied from a mapped file need not stay resident. It would be read again if it were used.
void release_if_mapped(const at::Tensor& tensor) {
  const bool is_mapped = !tensor.storage().resizable();
  if (is_mapped && tensor.is_contiguous()) advise(tensor, MADV_DONTNEED);
}

/// In transformers' order, where channel i of a head turns with channel i + dim / 2.
at::Tensor without_interleaving(const StoredTensor& stored) {
  if (stored.interleaved_heads == 0) return stored.data;
  at::Tensor ordered = stored.data.unflatten(0, {stored.interleaved_heads, -1, 2}).transpose(1, 2).flatten(0, 2);
  release_if_mapped(stored.data);
  return ordered;
}

}  // namespace

at::Tensor WeightMemory::take(int64_t bytes) {
  constexpr int64_t chunk_bytes = int64_t{64} << 20;
  if (!rest_.defined() || rest_.size(0) < bytes) {
    rest_ = at::empty({std::max(bytes, chunk_bytes)}, at::kByte);
    advise(rest_, MADV_HUGEPAGE);
  }
  at::Tensor taken = rest_.narrow(0, 0, bytes);
  rest_ = rest_.slice(0, round_up(bytes, 64));
  return taken;
}

bool TensorLoader::are_same(const std::string& first, const std::string& second) {
  used_.insert({first, second});
  const StoredTensor& one = checkpoint_.tensors.at(first);
  const StoredTensor& other = checkpoint_.tensors.at(second);
  if (one.shape != other.shape || one.blocks != other.blocks || one.data.dtype() != other.data.dtype()) return false;
  const auto slabs_of = [](const at::Tensor& data) { return data.flatten().split(int64_t{1} << 22); };
  return std::ranges::equal(slabs_of(one.data), slabs_of(other.data), [](const at::Tensor& a, const at::Tensor& b) {
    const bool is_same = std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
    release_if_mapped(a);
    release_if_mapped(b);
    return is_same;
  });
}

std::vector<std::string> TensorLoader::unused(const std::string& prefix) const {
  std::vector<std::string> names;
  const auto& tensors = checkpoint_.tensors;
  for (auto it = tensors.lower_bound(prefix); it != tensors.end() && it->first.starts_with(prefix); ++it) {
    if (!used_.contains(it->first)) names.push_back(it->first);
  }
  return names;
}

StoredTensor TensorLoader::tensor(const std::string& name, at::IntArrayRef shape, at::Device device) {
  if (checkpoint_.tensors.empty()) {
    const at::TensorOptions options(format_ == WeightFormat::stored ? device : at::kCPU);
    // As transformers starts a model, which keeps its activations finite.
    return {at::empty(shape, options.dtype(checkpoint_.config.info.dtype))
                .normal_(name.ends_with("norm.weight") ? 1 : 0, 0.02)};
  }
  if (!has(name)) fail("{}: the checkpoint lacks the tensor {}", checkpoint_.source, name);
  used_.insert(name);
  StoredTensor stored = checkpoint_.tensors.at(name);
  if (stored.shape != shape) {
    fail("{}: {} has the shape [{}], but {} implies [{}]", checkpoint_.source, stored.name,
         fmt::join(stored.shape, ", "), checkpoint_.config_source, fmt::join(shape, ", "));
  }
  const bool is_readable = stored.blocks ? shape.size() > 1 : stored.data.is_floating_point();
  if (!is_readable) fail("{}: {} is not of a floating type", checkpoint_.source, stored.name);
  stored.data = without_interleaving(stored);
  return stored;
}

at::Tensor TensorLoader::vector(const std::string& name, int64_t size, at::Device device, at::ScalarType type) {
  return tensor(name, {size}, device).data.to(device, type, /*non_blocking=*/false, /*copy=*/true);
}

TensorLoader::Source TensorLoader::find(const std::string& name, at::IntArrayRef shape, at::Device device) {
  const StoredTensor stored = tensor(name, shape, device);
  return {{stored.data.flatten(0, -2), stored.blocks, shape.back()}, stored.name};
}

/// What a quantized file has left in floats stays as it is, where the device allows.
at::ScalarType TensorLoader::float_type_for(const Source& source, at::Device device) const {
  return is_quantized_ && device.is_cpu() ? source.matrix.data.scalar_type() : checkpoint_.config.info.dtype;
}

ops::WeightType TensorLoader::type_for(const Source& source, MatrixRole role, at::Device device) const {
  if (source.matrix.blocks) return *source.matrix.blocks;
  if (role == MatrixRole::router) return ops::WeightType::float32;
  if (format_ == WeightFormat::stored) return ops::weight_type(float_type_for(source, device));
  // The head's errors go straight into the logits.
  return format_ == WeightFormat::int4 && role == MatrixRole::inner ? ops::WeightType::q4_0 : ops::WeightType::q8_0;
}

/// In slabs, so that neither the stored matrix nor its float32 copy is ever resident as a whole.
ops::Matrix TensorLoader::packed(const Source& source, ops::WeightType type, const at::Tensor& memory) const {
  const int64_t rows = source.matrix.rows();
  ops::Matrix result(memory, type, rows, source.matrix.columns);
  const int64_t slab_rows = round_up((int64_t{1} << 22) / source.matrix.columns + 1, ops::panel_rows);
  for (int64_t first = 0; first < rows; first += slab_rows) {
    const ops::StoredMatrix slab = source.matrix.part(first, std::min(slab_rows, rows - first));
    if (!result.fill(first, slab))
      fail("{}: {} cannot be quantized, as it holds NaN or a number beyond ±65,504", checkpoint_.source, source.name);
    release_if_mapped(slab.data);
  }
  return result;
}

ops::Matrix TensorLoader::matrix(const Source& source, MatrixRole role, at::Device device) {
  const ops::WeightType type = type_for(source, role, device);
  const int64_t bytes = ops::Matrix::packed_bytes(type, source.matrix.rows(), source.matrix.columns);
  if (device.is_cpu()) return packed(source, type, memory_.take(bytes));
  const at::ScalarType dtype = checkpoint_.config.info.dtype;
  if (!ops::layout_of(type).is_quantized()) return ops::Matrix(source.matrix.data.to(device, dtype));
  return ops::Matrix(packed(source, type, at::empty({bytes}, at::kByte)).dense(dtype).to(device));
}

ops::Matrix TensorLoader::table(const Source& source, at::Device device) {
  if (format_ != WeightFormat::stored || source.matrix.blocks) return matrix(source, MatrixRole::vocabulary, device);
  return ops::Matrix(source.matrix.data.to(device, float_type_for(source, device)));
}

}  // namespace kvpress::detail
