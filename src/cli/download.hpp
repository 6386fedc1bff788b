#pragma once

#include <kvpress/core/hub.hpp>
#include <set>

namespace kvpress::cli {

/// Fetches what is missing with the official `hf` client, or throws with the reason.
void download(const NotDownloaded& missing);

/// Throws for a repository that a download has not made whole.
[[noreturn]] void refuse_incomplete(const NotDownloaded& missing);

/// Where the cache cannot tell whether a model's repository has a chat template or generation_config.json, asks the hub
/// once, or warns if it cannot.
void complete_snapshot(const std::string& folder_or_name);

/// Runs `load` again after fetching each repository that it finds missing.
auto with_downloads(const auto& load) {
  for (std::set<std::string> fetched;;) {
    try {
      return load();
    } catch (const NotDownloaded& missing) {
      if (!fetched.insert(missing.repository()).second) refuse_incomplete(missing);
      download(missing);
    }
  }
}

}  // namespace kvpress::cli
