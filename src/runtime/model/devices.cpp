#include <ATen/ATen.h>

#include <charconv>
#include <kvpress/model/devices.hpp>

#include "core/fail.hpp"

namespace kvpress {
namespace {

using detail::fail;

/// Fills the devices in order, each up to `share` of its free memory. Empty if the layers do not fit.
std::vector<size_t> fill(std::span<const int64_t> needs, std::span<const int64_t> free_bytes, double share) {
  std::vector<size_t> places;
  size_t device = 0;
  int64_t used = 0;
  for (const int64_t bytes : needs) {
    while (device < free_bytes.size() &&
           static_cast<double>(used + bytes) > share * static_cast<double>(free_bytes[device])) {
      ++device;
      used = 0;
    }
    if (device == free_bytes.size()) return {};
    places.push_back(device);
    used += bytes;
  }
  return places;
}

}  // namespace

std::vector<c10::Device> cuda_devices() {
  const int count = at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0;
  std::vector<c10::Device> devices;
  devices.reserve(count);
  for (int index = 0; index < count; ++index) devices.emplace_back(at::kCUDA, index);
  return devices;
}

c10::Device parse_device(std::string_view name, int64_t local_rank) {
  if (name == "cpu") return at::kCPU;
  const std::vector<c10::Device> gpus = cuda_devices();
  if (name == "auto" && gpus.empty()) return at::kCPU;
  size_t index = gpus.empty() ? 0 : static_cast<size_t>(local_rank) % gpus.size();
  if (name != "auto" && name != "cuda") {
    const std::string_view digits = name.substr(std::min<size_t>(5, name.size()));
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), index);
    if (!name.starts_with("cuda:") || error != std::errc() || end != digits.end()) {
      fail("unknown device {:?}; expected auto, cpu, cuda or cuda:N", name);
    }
  }
  if (gpus.empty()) fail("CUDA is not available: either no GPU is visible, or this LibTorch is a CPU build");
  if (index >= gpus.size()) fail("there is no CUDA device {}: {} are visible", index, gpus.size());
  return gpus[index];
}

std::vector<size_t> place_layers(std::span<const int64_t> layer_bytes, int64_t embedding_bytes, int64_t output_bytes,
                                 std::span<const int64_t> free_bytes) {
  if (layer_bytes.empty()) return {};
  std::vector<int64_t> needs(layer_bytes.begin(), layer_bytes.end());
  needs.front() += embedding_bytes;
  needs.back() += output_bytes;
  if (fill(needs, free_bytes, 1).empty()) {
    fail("the model's {} MiB do not fit in the {} MiB that are free on {} devices",
         std::reduce(needs.begin(), needs.end()) >> 20, std::reduce(free_bytes.begin(), free_bytes.end()) >> 20,
         free_bytes.size());
  }
  // The lowest share that fits leaves the most room for caches on the fullest device.
  double low = 0;
  double high = 1;
  for (int round = 0; round < 50; ++round)
    (fill(needs, free_bytes, (low + high) / 2).empty() ? low : high) = (low + high) / 2;
  return fill(needs, free_bytes, high);
}

}  // namespace kvpress
