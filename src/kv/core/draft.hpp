#pragma once

#include <optional>

#include "core/files.hpp"

namespace kvpress::detail {

/// A file that is being written, and takes its place only when it is whole. Where the file system allows, it has no
/// name until then, so that a killed process leaves nothing. Elsewhere the next draft of that file clears up.
class Draft {
 public:
  /// Throws if `target` cannot be written. A file that is there passes its mode on; otherwise a private one is for its
  /// owner alone.
  explicit Draft(std::filesystem::path target, bool is_private = false);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  void write(std::string_view bytes) const { file_->write(bytes); }
  void publish() const;

 private:
  std::filesystem::path target_;
  std::filesystem::path name_;
  std::optional<File> file_;
  bool unnamed_ = false;
};

}  // namespace kvpress::detail
