#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace kvpress::test {

std::filesystem::path source_dir();
std::filesystem::path binary_dir();

/// The folder of a tiny random checkpoint: "llama", "qwen2", "qwen3", "mistral", "phi3" or "gemma3_text".
std::filesystem::path tiny_model(std::string_view family);

std::string read_bytes(const std::filesystem::path& file);
void write_bytes(const std::filesystem::path& file, std::string_view bytes);

/// An empty folder that is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace kvpress::test
