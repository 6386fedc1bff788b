// Gives every ATen op that has a CPU kernel a CUDA one, which counts it and then runs the CPU's.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <set>
#include <thread>

#include "pretend_gpu/device/fused_attention.hpp"
#include "pretend_gpu/device/graphs.hpp"
#include "pretend_gpu/device/host_call.hpp"
#include "pretend_gpu/device/memory.hpp"
#include "pretend_gpu/device/state.hpp"

namespace kvpress::pretend_gpu {
namespace {

using Op = c10::OperatorHandle;
using torch::jit::Stack;

constexpr c10::DispatchKeySet cpu_keys(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet cuda_keys(c10::DispatchKey::CUDA);

/// Made of other ops on the CPU, or missing there, but one kernel on CUDA.
const std::set<std::string> fused_on_cuda{"aten::copy_",
                                          "aten::bmm.dtype",
                                          "aten::_foreach_copy_",
                                          "aten::rms_norm",
                                          "aten::scaled_dot_product_attention",
                                          "aten::_flash_attention_forward",
                                          "aten::_efficient_attention_forward"};

/// The first of these loads a library.
constexpr std::string_view solvers[]{"aten::linalg_cholesky_ex", "aten::linalg_inv_ex",
                                     "aten::linalg_solve_triangular"};

/// The host needs their result, or its size.
constexpr std::string_view waiting_ops[]{"aten::nonzero",  "aten::masked_select", "aten::equal",
                                         "aten::bincount", "aten::_unique2",      "aten::unique_consecutive"};

bool is_among(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::span<c10::IValue> arguments_of(const Op& op, Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

void count_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return;
  if (to.is_cuda() && from.is_cuda()) return note_launch("aten::copy_");
  const auto bytes = static_cast<int64_t>(to.numel() * from.element_size());
  const bool is_pageable = (to.is_cpu() ? to : from).storage().allocator() != &pinned_allocator();
  to.is_cpu() ? note_download(bytes) : note_upload(bytes);
  if (non_blocking && !is_pageable) return;
  note_sync(to.is_cpu() ? "download" : "blocking upload");
}

/// `arguments` are still the device's.
void count(const Op& op, std::span<const c10::IValue> arguments) {
  const std::string_view name = op.schema().name();
  if (name == "aten::copy_") return count_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  if (name == "aten::resize_") return;
  if (name == "aten::_local_scalar_dense") {
    note_download(arguments[0].toTensor().element_size());
    return note_sync("download");
  }
  note_launch(op.schema().name().c_str());
  if (is_among(waiting_ops, name)) note_sync(op.schema().name().c_str());
  if (name == "aten::_flash_attention_forward") note_flash_call();
  if (name == "aten::scaled_dot_product_attention") {
    TORCH_CHECK(!has_fault("no_nvrtc") || arguments[0].toTensor().scalar_type() == at::kFloat,
                "pretend GPU: cuDNN Frontend error: No valid execution plans built.");
    const bool has_mask = !arguments[3].isNone();
    note_attention_shape(c10::str(arguments[0].toTensor().sizes(), arguments[1].toTensor().sizes(), has_mask));
  }
}

/// CUDA adds with atomics, so the order of the sums, and their rounding, changes from run to run.
void shuffle_index_add(std::span<c10::IValue> arguments) {
  static const at::Generator random = at::detail::createCPUGenerator(1);
  const int64_t dim = arguments[1].toInt();
  const at::Tensor index = arguments[2].toTensor();
  const at::Tensor source = arguments[3].toTensor();
  if (index.dim() != 1 || source.dim() == 0 || source.size(dim) != index.size(0)) return;
  const at::Tensor order = at::randperm(index.size(0), random, at::kLong);
  arguments[2] = index.index_select(0, order);
  arguments[3] = source.index_select(dim, order);
}

/// CUDA sorts the indices, so its sums repeat. The CPU's threads race unless they are told not to.
void index_put_in_order(const Op& op, Stack& stack) {
  at::Context& context = at::globalContext();
  const auto restore = c10::make_scope_exit(
      [&, was = context.deterministicAlgorithms(), warned = context.deterministicAlgorithmsWarnOnly()] {
        context.setDeterministicAlgorithms(was, warned);
      });
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  op.callBoxed(stack);
}

/// Keeps the call for later, over host tensors that hold no device memory alive, and returns the tensor that it writes.
void capture(const Op& op, Stack& stack) {
  const std::string& name = op.schema().name();
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  if (name == "aten::copy_" && !(arguments[0].toTensor().is_cuda() && arguments[1].toTensor().is_cuda()))
    refuse_in_capture("a copy to or from the host");
  if (name == "aten::_local_scalar_dense" || is_among(waiting_ops, name)) refuse_in_capture("a wait (" + name + ")");
  const auto written = std::ranges::find_if(op.schema().arguments(), [](const c10::Argument& argument) {
    return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  });
  if (written == op.schema().arguments().end() || op.schema().returns().size() != 1)
    refuse_in_capture("an allocation, for the result of " + name);

  const c10::IValue result = arguments[written - op.schema().arguments().begin()];
  const HostCall call(op.schema(), stack);
  add_to_graph([op, lent = Stack(arguments.begin(), arguments.end())] {
    const auto lock = exclusive();
    note_launch(op.schema().name().c_str());
    Stack again = lent;
    op.callBoxed(again);
  });
  torch::jit::drop(stack, arguments.size());
  stack.push_back(result);
}

/// That takes a while, and LibTorch throws in another thread that comes meanwhile.
void load_solvers() {
  static std::atomic<bool> has_begun = false;
  static std::atomic<bool> has_ended = false;
  if (has_ended) return;
  TORCH_CHECK(!has_begun.exchange(true), "pretend GPU: lazy wrapper should be called at most once");
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  has_ended = true;
}

/// As tensor cores multiply: from two factors of 16 bits into float32.
void widening_product(Stack& stack) {
  at::Tensor left;
  at::Tensor right;
  at::ScalarType type{};
  torch::jit::pop(stack, left, right, type);
  TORCH_CHECK(left.dtype() == right.dtype() && left.element_size() == 2 && type == at::kFloat,
              "pretend GPU: bmm() widens only two factors of one 16-bit type, and only to float32");
  stack.emplace_back(at::bmm(left.to(type), right.to(type)));
}

void run_on_host(const Op& op, Stack* stack) {
  if (is_capturing()) return capture(op, *stack);
  const std::string_view name = op.schema().name();
  if (is_among(solvers, name)) load_solvers();
  const auto lock = exclusive();
  count(op, arguments_of(op, *stack));
  HostCall call(op.schema(), *stack);
  if (name == "aten::index_add" || name == "aten::index_add_") shuffle_index_add(call.values());
  if (name == "aten::_flash_attention_forward") {
    flash_attention(op, *stack);
  } else if (name == "aten::_efficient_attention_forward") {
    efficient_attention(op, *stack);
  } else if (name == "aten::bmm" && op.schema().overload_name() == "dtype") {
    widening_product(*stack);
  } else if (name == "aten::_index_put_impl_") {
    index_put_in_order(op, *stack);
  } else {
    op.redispatchBoxed(cpu_keys, stack);
  }
  call.finish();
}

/// A view only describes its input's memory anew, which the CPU's code does for any device.
void make_view(const Op& op, Stack* stack) { op.redispatchBoxed(cpu_keys, stack); }

bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* const aliasing = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return aliasing != nullptr && !aliasing->isWrite();
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return noted(at::detail::empty_generic(sizes, &allocator(), cuda_keys, c10::dtype_or_default(type), format));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return noted(at::detail::empty_strided_generic(sizes, strides, &allocator(), cuda_keys, c10::dtype_or_default(type)));
}

/// One by one: a fallback for the whole key would lose to composite kernels, and some of those call CUDA's own code.
[[maybe_unused]] const bool registered = [] {
  // Never destroyed, which would take the kernels back.
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  // The commonest views, without the cost of boxing their sizes.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<Op> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    const std::string full_name = c10::toString(name);
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !fused_on_cuda.contains(full_name)) continue;
    library.impl(full_name.c_str(), is_view(op->schema()) ? torch::CppFunction::makeFromBoxedFunction<&make_view>()
                                                          : torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  return true;
}();

}  // namespace
}  // namespace kvpress::pretend_gpu
