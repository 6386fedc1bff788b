#pragma once

#include <kvpress/engine/generation.hpp>

#include "server/errors.hpp"

// The fields of a request, apart from its prompt and its press.
namespace kvpress::server {

/// What errors call a body.
constexpr const char* request_source = "the request";

enum class Endpoint { chat, completion };

/// Throws, naming the field, if one asks for what the server does not do. The caller reads `also_read`.
void refuse_unsupported_fields(const Field& request, Endpoint endpoint, std::string_view also_read = {});

/// Like Field::items(), but it refuses more than `most` before it lists any.
std::vector<Field> at_most(const Field& list, size_t most);

/// For what a request leaves out.
struct SamplingDefaults {
  GenerateOptions generate{.temperature = 1};
  std::optional<int64_t> max_tokens;  ///< Of a chat's reply
};

/// OpenAI's, with what the checkpoint's generation_config.json or its GGUF file says in their place.
SamplingDefaults read_sampling_defaults(const std::filesystem::path& checkpoint);

/// What is to be generated for each prompt, and how it is to be shown.
struct AnswerFields {
  AnswerFields(const Field& request, Endpoint endpoint, const SamplingDefaults& defaults);

  /// For the `index`th answer to a prompt. Without a seed, each call draws one.
  GenerateOptions options_for(int64_t index) const;

  GenerateOptions generate;
  std::optional<uint64_t> seed;
  std::optional<int64_t> max_tokens;
  bool asks_for_tokens = false;  ///< `max_tokens` is not merely the checkpoint's bound.
  int64_t answers = 1;
  /// If set, tokens come with their log-probabilities, and with this many of the likeliest.
  std::optional<int64_t> top_logprobs;
  bool echo = false;
  bool stream = false;
  bool stream_usage = false;
};

}  // namespace kvpress::server
