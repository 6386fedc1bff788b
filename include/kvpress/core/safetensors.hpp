#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace kvpress {

/// The contents of a .safetensors file.
struct Safetensors {
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

/// Maps `file` into memory after checking its whole header. The tensors share the mapping and keep it alive; writing
/// to them never changes the file.
Safetensors read_safetensors(const std::filesystem::path& file);

/// Creates missing folders and replaces `file` atomically: it is either whole and new, or as it was. A file that is
/// replaced keeps its mode, and a new one that `is_private` is for its owner alone.
void write_safetensors(const std::filesystem::path& file, const Safetensors& contents, bool is_private = false);

}  // namespace kvpress
