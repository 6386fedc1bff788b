#pragma once

#include <memory>
#include <span>

#include "core/json.hpp"

namespace kvpress::detail {

/// The types of tensor that can be read, by their numbers in a file.
enum class GgufType : uint32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q5_0 = 6,
  q8_0 = 8,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  bf16 = 30
};

struct GgufTensor {
  std::string name;
  GgufType type = GgufType::f32;
  std::vector<int64_t> shape;  ///< Outermost first, as ATen has it
  std::span<char> bytes;
};

/// A GGUF file of version 2 or 3, mapped and checked: each tensor lies whole in the file, and overlaps no other.
/// https://github.com/ggml-org/ggml/blob/master/docs/gguf.md
class Gguf {
 public:
  explicit Gguf(const std::filesystem::path& file);

  /// Whether `path` is a regular file that starts as a GGUF file does.
  static bool is_at(const std::filesystem::path& path);

  const std::string& source() const { return source_; }
  /// A value of the metadata, by its whole key.
  Field operator[](std::string_view key) const { return Field(metadata_, source_)[key]; }
  const std::vector<GgufTensor>& tensors() const { return tensors_; }
  /// The tensors' bytes last as long as this.
  const std::shared_ptr<char>& mapping() const { return mapping_; }

 private:
  std::string source_;
  std::shared_ptr<char> mapping_;
  Json metadata_ = Json::object();
  std::vector<GgufTensor> tensors_;
};

}  // namespace kvpress::detail
