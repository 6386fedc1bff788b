#include <ATen/Parallel.h>
#include <torch/version.h>

#include <kvpress/ops/kernels.hpp>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "cli/twins/twin_checks.hpp"
#include "core/fail.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress::cli {
namespace {

std::string state_of(at::Device gpu) {
  if (ops::cuda::kernel_fault(gpu) != nullptr) return "cannot load the kernels, so it runs the slower twins";
  return format_bytes(ops::cuda::backend()->free_bytes(gpu)) + " free";
}

/// On a few sets of hard inputs. Empty if the kernel agrees with its twin.
std::string fault_of(const ops::TwinCheck& check, at::Device device) {
  try {
    for (uint64_t seed = 0; seed < 3; ++seed) check.run(ops::tuned_ops(), device, seed);
    return "";
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    return reason.substr(0, reason.find('\n'));
  }
}

/// Each kernel of the device, with its fault.
std::vector<std::pair<std::string, std::string>> check_kernels(at::Device device) {
  if (const char* const fault = ops::cuda::kernel_fault(device)) return {{"all", fault}};
  std::vector<std::pair<std::string, std::string>> verdicts;
  for (const ops::TwinCheck& check : ops::twin_checks()) {
    if (check.has_kernels_on(device.type())) verdicts.emplace_back(check.name, fault_of(check, device));
  }
  return verdicts;
}

class Doctor {
 public:
  void add_flags(CLI::App& app) { app.add_option("--device", device_, "Check only this one: cpu, cuda or cuda:N"); }

  void run() const {
    std::vector<at::Device> devices = cuda_devices();
    const bool has_kernels = ops::cuda::backend() != nullptr;
    ResultTable build{
        .alignments = "ll",
        .rows = {{"kvpress", KVPRESS_VERSION},
                 {"LibTorch", TORCH_VERSION},
                 {"compiler", __VERSION__},
                 {"CPU", fmt::format("{} kernels, {} threads", ops::cpu_target(), at::get_num_threads())},
                 {"CUDA kernels",
                  has_kernels ? "built in" : "not built: there was no nvcc, so a GPU would run the slower twins"}}};
    if (devices.empty())
      build.rows.push_back({"GPUs", "none: either none is visible, or this LibTorch is a CPU build"});
    for (const at::Device gpu : devices) build.rows.push_back({gpu.str(), has_kernels ? state_of(gpu) : "visible"});
    if (!has_kernels) devices.clear();
    devices.insert(devices.begin(), at::kCPU);
    if (!device_.empty()) devices = {parse_device(device_)};
    show(build);

    print("\n");
    int failures = 0;
    ResultTable results{{"device", "kernel", "against its twin"}, "lll"};
    for (const at::Device device : devices) {
      for (const auto& [kernel, fault] : check_kernels(device)) {
        failures += fault.empty() ? 0 : 1;
        results.rows.push_back({device.str(), kernel, fault.empty() ? "ok" : "FAILED: " + fault});
      }
    }
    show(results);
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
