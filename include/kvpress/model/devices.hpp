#pragma once

#include <c10/core/Device.h>

#include <span>
#include <string_view>
#include <vector>

namespace kvpress {

/// The GPUs that LibTorch can use: none with a CPU build of it.
std::vector<c10::Device> cuda_devices();

/// "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one. A device that cannot be used is an error that says
/// why. Where no index is given, `local_rank` picks among the GPUs in turn.
c10::Device parse_device(std::string_view name, int64_t local_rank = 0);

/// The index of each layer's device, never falling, so that the devices fill up about evenly. The embedding goes with
/// the first layer and the output matrix with the last. Throws if the weights do not fit.
std::vector<size_t> place_layers(std::span<const int64_t> layer_bytes, int64_t embedding_bytes, int64_t output_bytes,
                                 std::span<const int64_t> free_bytes);

}  // namespace kvpress
