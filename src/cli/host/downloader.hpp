#pragma once

#include <kvpress/core/hub.hpp>
#include <optional>
#include <set>
#include <vector>

#include "core/notify.hpp"

namespace kvpress::detail {

/// Fills the Hugging Face cache, by running the official `hf` client. Loading a model never does so by itself.
struct Downloader {
  /// It goes before the PATH's client.
  std::string preferred_client;
  /// A descriptor on which the client shows its progress. Without one, its output serves only to explain a failure.
  std::optional<int> terminal;
  Notify note;
  Notify warn;

  /// Runs `load` again after fetching each repository that it finds missing.
  auto retry(const auto& load) const {
    for (std::set<std::string> fetched;;) {
      try {
        return load();
      } catch (const NotDownloaded& missing) {
        if (!fetched.insert(missing.repository()).second) refuse_incomplete(missing);
        download(missing);
      }
    }
  }

  /// Where the cache cannot tell whether a model's repository has a chat template or generation_config.json, asks the
  /// hub once, or warns if it cannot.
  void complete_snapshot(const std::string& folder_or_name) const;

 private:
  void download(const NotDownloaded& missing) const;
  /// For a repository that a download has not made whole.
  [[noreturn]] static void refuse_incomplete(const NotDownloaded& missing);
  /// Runs `hf download` with `options`. Returns why it failed, if it did.
  std::optional<std::string> fetch(const std::string& repository, const std::vector<std::string>& options) const;
};

}  // namespace kvpress::detail
