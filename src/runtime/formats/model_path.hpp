#pragma once

#include <filesystem>
#include <string>

namespace kvpress::detail {

/// find_checkpoint(), or the file itself if `name` is one, which must then be a GGUF file. Throws NotDownloaded
/// if the hub cache lacks a file that the model or its tokenizer would read.
std::filesystem::path find_model(const std::string& name);

}  // namespace kvpress::detail
