#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress::detail {

/// The files that a run reads, so that none of its outputs replaces one.
class Inputs {
 public:
  /// "-" is standard input, which may come from a file. An empty name is none.
  Inputs& add(const std::string& file);
  Inputs& add(std::span<const std::string> files);
  /// The checkpoint's files, and a chat template that was given.
  Inputs& add(const Pipeline& pipeline);
  /// Its assets.
  Inputs& add(const AnyPress& press);

  /// Throws if `output` is one of them under any name, or cannot be written. Call it before the long work.
  void check_output(const std::filesystem::path& output) const;

 private:
  std::vector<std::filesystem::path> files_;
};

}  // namespace kvpress::detail
