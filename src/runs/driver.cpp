#include "runs/driver.hpp"

namespace kvpress::detail {

SessionOptions with_cache_type(SessionOptions options, std::optional<CacheType> type) {
  options.cache_type = type ? std::optional(type->keys) : std::nullopt;
  options.value_type = type && type->values != type->keys ? std::optional(type->values) : std::nullopt;
  return options;
}

std::string cache_type_name(std::optional<CacheType> type) { return type ? name_of(*type) : "auto"; }

OrderedJson cache_settings(const CompressOptions& cache) {
  std::optional<CacheType> type;
  if (const std::optional<RowType> keys = cache.session.cache_type)
    type = {*keys, cache.session.value_type.value_or(*keys)};
  return {{"cache_dtype", cache_type_name(type)}, {"prefill_chunk", cache.prefill_chunk}};
}

OrderedJson prompt_settings(const PromptOptions& prompts) {
  return {{"chat_template", prompts.chat_template.string()},
          {"control_tokens_as_text", prompts.control_tokens_as_text}};
}

}  // namespace kvpress::detail
