#pragma once

#include "cli/host/downloader.hpp"

namespace kvpress::cli {

/// With the client that kvpress was built with, and standard error for its progress.
detail::Downloader downloader();

}  // namespace kvpress::cli
