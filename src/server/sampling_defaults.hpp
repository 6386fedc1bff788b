#pragma once

#include <kvpress/engine/generation.hpp>

namespace kvpress::server {

/// For what a request leaves out.
struct SamplingDefaults {
  GenerateOptions generate{.temperature = 1};
  std::optional<int64_t> max_tokens;  ///< Of a chat's reply
};

/// OpenAI's, with what the checkpoint's generation_config.json or its GGUF file says in their place.
SamplingDefaults read_sampling_defaults(const std::filesystem::path& checkpoint);

}  // namespace kvpress::server
