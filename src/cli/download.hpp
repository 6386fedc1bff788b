#pragma once

#include <kvpress/core/hub.hpp>
#include <set>

namespace kvpress::cli {

/// Fetches what is missing with the official `hf` client, or throws with the reason.
void download(const NotDownloaded& missing);

/// Runs `load` again after fetching each repository that it finds missing.
auto with_downloads(const auto& load) {
  for (std::set<std::string> fetched;;) {
    try {
      return load();
    } catch (const NotDownloaded& missing) {
      if (!fetched.insert(missing.repository()).second) {
        throw InputError(missing.repository() + " has no whole set of safetensors files; other formats are not read");
      }
      download(missing);
    }
  }
}

}  // namespace kvpress::cli
