#include "store/driver.hpp"

namespace kvpress::detail {

SessionOptions with_cache_type(SessionOptions options, std::optional<CacheType> type) {
  options.cache_type = type ? std::optional(type->keys) : std::nullopt;
  options.value_type = type && type->values != type->keys ? std::optional(type->values) : std::nullopt;
  return options;
}

std::optional<CacheType> cache_type_of(const SessionOptions& options) {
  if (!options.cache_type) return std::nullopt;
  return CacheType{*options.cache_type, options.value_type.value_or(*options.cache_type)};
}

std::string cache_type_name(std::optional<CacheType> type) { return type ? name_of(*type) : "auto"; }

OrderedJson cache_settings(const CompressOptions& cache) {
  return {{"cache_dtype", cache_type_name(cache_type_of(cache.session))}, {"prefill_chunk", cache.prefill_chunk}};
}

OrderedJson prompt_settings(const PromptOptions& prompts) {
  return {{"chat_template", prompts.chat_template.string()},
          {"control_tokens_as_text", prompts.control_tokens_as_text},
          {"allow_control_tokens", !prompts.control_tokens_as_text}};
}

void RunSetup::resume(const Json& settings, const std::filesystem::path& results) {
  if (names_control_tokens || !settings.is_object()) return;
  prompts.control_tokens_as_text = Field(settings, results)["control_tokens_as_text"].flag_or(false);
}

void RunSetup::note_resumed(const std::filesystem::path& results, const Notify& note) const {
  if (!names_control_tokens && !prompts.control_tokens_as_text)
    note(results.string() + " was made with control tokens allowed, and goes on so");
}

}  // namespace kvpress::detail
