#include "pretend_gpu/device/host_call.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "pretend_gpu/device/memory.hpp"
#include "pretend_gpu/device/state.hpp"

namespace kvpress::pretend_gpu {
namespace {

void copy_layout(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

/// A tensor with the type and layout of `like`, on the device of `storage`.
at::Tensor over(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_layout(tensor, like);
  return tensor;
}

c10::Storage seen_from_host(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(host_address(storage.data()), c10::kCPU),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

c10::Storage copied_to(c10::Device device, const c10::Storage& storage) {
  const c10::DeviceGuard guard(device);
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), allocate_copy(storage.data(), storage.nbytes()),
          &allocator(), /*resizable=*/true};
}

c10::List<at::Tensor> map_list(const c10::IValue& list, const auto& change) {
  c10::List<at::Tensor> changed;
  for (const at::Tensor& tensor : list.toTensorVector()) changed.push_back(change(tensor));
  return changed;
}

}  // namespace

at::Tensor noted(at::Tensor fresh) {
  if (fresh.scalar_type() == at::kFloat) note_float32_tensor(static_cast<int64_t>(fresh.storage().nbytes()));
  return fresh;
}

HostCall::HostCall(const c10::FunctionSchema& schema, torch::jit::Stack& stack)
    : name_(schema.name()),
      is_copy_(name_ == std::string_view("aten::copy_")),
      stack_(stack),
      first_(stack.size() - schema.arguments().size()) {
  for (size_t i = 0; i < values().size(); ++i) {
    const c10::AliasInfo* const aliasing = schema.arguments()[i].alias_info();
    lend(values()[i], aliasing != nullptr && aliasing->isWrite());
  }
}

void HostCall::lend(c10::IValue& argument, bool is_written) {
  TORCH_CHECK(!argument.isGenerator(), "pretend GPU: ", name_, " got a CPU generator");
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    const bool is_scalar = tensor.defined() && tensor.dim() == 0 && !is_written;
    argument = lend(tensor, is_copy_ || is_scalar);
  } else if (argument.isTensorList()) {
    argument = map_list(argument, [&](const at::Tensor& tensor) { return lend(tensor, false); });
  } else if (argument.isOptionalTensorList()) {
    // The indices of index() and index_put(). CUDA uploads those on the host, and counts a mask's entries.
    c10::List<std::optional<at::Tensor>> indices;
    for (const std::optional<at::Tensor>& index : argument.toOptionalTensorVector()) {
      const bool is_given = index && index->defined();
      if (is_given && index->is_cpu()) {
        note_upload(static_cast<int64_t>(index->nbytes()));
        note_sync("blocking upload");
      }
      if (is_given && index->is_cuda() && index->scalar_type() == at::kBool) note_sync(name_.c_str());
      indices.push_back(is_given ? lend(*index, true) : index);
    }
    argument = indices;
  } else if (argument.isDevice() && argument.toDevice().is_cuda()) {
    if (!device_) use(argument.toDevice());
    argument = c10::Device(c10::kCPU);
  }
}

at::Tensor HostCall::lend(const at::Tensor& tensor, bool may_be_on_host) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda()) {
    TORCH_CHECK(may_be_on_host, "pretend GPU: ", name_, " mixes a CPU tensor of ", tensor.sizes(),
                " with CUDA tensors");
    return tensor;
  }
  use(tensor.device());
  // Views of one storage must stay so, or ATen's checks for overlap would miss them.
  const auto relative =
      std::ranges::find_if(loans_, [&](const Loan& loan) { return loan.on_device.is_alias_of(tensor); });
  c10::Storage storage = relative != loans_.end() ? relative->on_host.storage() : seen_from_host(tensor.storage());
  loans_.push_back({tensor, over(std::move(storage), tensor)});
  return loans_.back().on_host;
}

void HostCall::use(c10::Device device) {
  if (!device_) device_ = device;
  TORCH_CHECK(is_copy_ || device == *device_, "pretend GPU: ", name_, " mixes ", *device_, " and ", device);
}

void HostCall::finish() {
  // The kernel may have resized an argument that it writes.
  for (const auto& [on_device, on_host] : loans_) {
    if (on_host.storage().data() != host_address(on_device.storage().data()))
      on_device.unsafeGetTensorImpl()->set_storage_keep_dtype(copied_to(on_device.device(), on_host.storage()));
    if (on_host.sizes() != on_device.sizes() || on_host.strides() != on_device.strides())
      copy_layout(on_device, on_host);
  }
  for (c10::IValue& result : values()) {
    if (result.isTensor()) result = take_back(result.toTensor());
    if (result.isTensorList()) result = map_list(result, [&](const at::Tensor& tensor) { return take_back(tensor); });
  }
}

at::Tensor HostCall::take_back(const at::Tensor& result) const {
  if (!result.defined()) return result;
  for (const Loan& loan : loans_) {
    if (loan.on_host.is_same(result)) return loan.on_device;
  }
  for (const Loan& loan : loans_) {
    if (loan.on_host.is_alias_of(result)) return over(loan.on_device.storage(), result);
  }
  return is_copy_ ? result : noted(over(copied_to(*device_, result.storage()), result));
}

}  // namespace kvpress::pretend_gpu
