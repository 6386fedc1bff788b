#pragma once

#include <kvpress/core/hub.hpp>
#include <optional>
#include <set>

#include "core/notify.hpp"

namespace kvpress::detail {

/// Fills the Hugging Face cache, by running the official `hf` client. Loading a model never does so by itself.
struct Downloader {
  /// It goes before the PATH's client.
  std::string preferred_client;
  /// A descriptor on which the client shows its progress. Without one, its output serves only to explain a failure.
  std::optional<int> terminal;
  Notify note;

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

 private:
  void download(const NotDownloaded& missing) const;
  /// For a repository that a download has not made whole.
  [[noreturn]] static void refuse_incomplete(const NotDownloaded& missing);
};

}  // namespace kvpress::detail
