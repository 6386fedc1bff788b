#pragma once

#include <kvpress/engine/generation.hpp>

#include "core/notify.hpp"
#include "engine/folder_index.hpp"

namespace kvpress::detail {

/// Keeps prefixes that have left memory, each as a saved cache. The files are its only state, so they outlive the
/// process, and several processes may share them. Once it is made, a file that fails costs a warning and a prefill.
class PrefixFolder {
 public:
  /// What a prefix was made from.
  struct Key {
    std::string_view settings;
    std::span<const ContextSpan> spans;
  };

  /// Throws if the folder cannot be written.
  PrefixFolder(std::filesystem::path folder, int64_t limit, std::shared_ptr<const ModelInfo> model, Notify warn);

  /// Drops the least recently used files to make room, under the limit and on the disk. Returns whether the prefix is
  /// there now.
  bool save(const Key& key, const Session& session);

  struct Found {
    std::filesystem::path file;
    size_t spans;
    int64_t bytes;
  };
  /// The longest prefix of `key` that has a file, if it has more than `least_spans`.
  std::optional<Found> find(const Key& key, size_t least_spans) const;
  /// Nothing if the file turns out to be damaged, or to hold another prefix.
  std::optional<Session> load(const Found& found, const Key& key, const AnyPress& press);

  int64_t bytes() const { return index_.bytes(); }
  int64_t loads() const { return loads_; }

 private:
  /// For each prefix of `key`, from the shortest.
  std::vector<std::filesystem::path> files_of(const Key& key) const;
  std::string spell(const Key& key) const;
  void write(const std::filesystem::path& file, const Key& key, const Session& session);

  std::filesystem::path folder_;
  int64_t limit_;
  std::shared_ptr<const ModelInfo> model_;
  std::string model_identity_;
  Notify warn_;
  FolderIndex index_;
  int64_t loads_ = 0;
};

}  // namespace kvpress::detail
