#include "runs/driver.hpp"

#include "ops/type_names.hpp"

namespace kvpress::detail {

OrderedJson cache_settings(const CompressOptions& cache) {
  const std::optional<RowType> type = cache.session.cache_type;
  return {{"cache_dtype", type ? name_of(*type) : "auto"}, {"prefill_chunk", cache.prefill_chunk}};
}

OrderedJson prompt_settings(const PromptOptions& prompts) {
  return {{"chat_template", prompts.chat_template.string()},
          {"control_tokens_as_text", prompts.control_tokens_as_text}};
}

}  // namespace kvpress::detail
