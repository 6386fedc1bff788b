#include <ATen/Parallel.h>
#include <torch/version.h>

#include <kvpress/ops/kernels.hpp>

#include "cli/flags.hpp"
#include "cli/host/diagnosis.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"

namespace kvpress::cli {
namespace {

std::string state_of(at::Device gpu) {
  if (!detail::kernel_fault(gpu).empty()) return "cannot load the kernels, so it runs the slower twins";
  return format_bytes(detail::free_gpu_bytes(gpu)) + " free";
}

class Doctor {
 public:
  void add_flags(CLI::App& app) { app.add_option("--device", device_, "Check only this one: cpu, cuda or cuda:N"); }

  void run() const {
    std::vector<at::Device> devices = cuda_devices();
    const bool has_kernels = detail::has_cuda_kernels();
    Table build({"kvpress", KVPRESS_VERSION}, "ll");
    build.add({"LibTorch", TORCH_VERSION});
    build.add({"compiler", __VERSION__});
    build.add({"CPU", fmt::format("{} kernels, {} threads", ops::cpu_target(), at::get_num_threads())});
    build.add({"CUDA kernels",
               has_kernels ? "built in" : "not built: there was no nvcc, so a GPU would run the slower twins"});
    if (devices.empty()) build.add({"GPUs", "none: either none is visible, or this LibTorch is a CPU build"});
    for (const at::Device gpu : devices) build.add({gpu.str(), has_kernels ? state_of(gpu) : "visible"});
    if (!has_kernels) devices.clear();
    devices.insert(devices.begin(), at::kCPU);
    if (!device_.empty()) devices = {parse_device(device_)};
    build.show();

    print("\n");
    int failures = 0;
    Table results({"device", "kernel", "against its twin"}, "lll");
    for (const at::Device device : devices) {
      for (const auto& [kernel, fault] : detail::check_kernels(device)) {
        failures += fault.empty() ? 0 : 1;
        results.add({device.str(), kernel, fault.empty() ? "ok" : "FAILED: " + fault});
      }
    }
    results.show();
    if (failures > 0) detail::fail<Error>("{} checks failed; KVPRESS_KERNELS=reference avoids the kernels", failures);
  }

 private:
  std::string device_;
};

}  // namespace

void add_doctor(CLI::App& program) {
  add_command<Doctor>(program, "doctor", "Show the build and the devices, and check each kernel against its twin");
}

}  // namespace kvpress::cli
