#pragma once

#include <filesystem>
#include <kvpress/core/safetensors.hpp>
#include <kvpress/press/runner.hpp>

namespace kvpress {

/// The learned tensors of a press, from a safetensors file.
class Assets {
 public:
  /// `place` is a file, or a folder or hub name that holds `file_name`.
  explicit Assets(const std::string& place, const std::string& file_name = "model.safetensors");

  /// Throws unless `place` is empty, exists or has the form of a hub name: for a press's validate().
  static void check_place(const std::string& place);
  /// The same for assets that are published in another format, so that `place` may not be empty.
  static void check_converted(std::string_view press, const std::string& place);
  /// The parts of `all` ([layers, ...]), each on its layer's device.
  static std::vector<at::Tensor> by_layer(const at::Tensor& all, const ModelInfo& model);
  /// The last part of the model's name, as the names of published assets use it.
  static std::string short_name(const ModelInfo& model);

  const std::filesystem::path& file() const { return file_; }

  bool contains(const std::string& name) const { return contents_.tensors.contains(name); }
  /// As float32. Throws unless it is finite and has `shape`, in which −1 stands for any size above 0.
  at::Tensor get(const std::string& name, at::IntArrayRef shape, at::Device device = at::kCPU) const;
  /// The file as a PEFT LoRA adapter, with adapter_config.json beside it.
  Adapter adapter(const ModelInfo& model) const;
  /// Throws if the file states a format version other than this.
  void require_version(std::string_view version) const;

 private:
  std::filesystem::path file_;
  Safetensors contents_;
};

}  // namespace kvpress
