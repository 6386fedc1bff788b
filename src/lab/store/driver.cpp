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

void generate_each(const Model& model, size_t count, int64_t batch_size,
                   const std::function<GenerationRequest(size_t)>& start,
                   const std::function<void(int64_t, Generation)>& done) {
  size_t next = 0;
  generate_batch(model, batch_size, [&] { return next < count ? std::optional(start(next++)) : std::nullopt; }, done);
}

OrderedJson RunSetup::settings(const CompressOptions& cache) const {
  OrderedJson all{{"model", model}, {"dtype", dtype}};
  if (!weights.empty()) all["weights"] = weights;
  all.update({{"cache_dtype", cache_type_name(cache_type_of(cache.session))},
              {"prefill_chunk", cache.prefill_chunk},
              {"chat_template", prompts.chat_template.string()},
              {"control_tokens_as_text", prompts.control_tokens_as_text},
              {"allow_control_tokens", !prompts.control_tokens_as_text}});
  return all;
}

void RunSetup::resume(const Json& stored, const std::filesystem::path& results) {
  if (names_control_tokens) return;
  prompts.control_tokens_as_text = Field(stored, results)["control_tokens_as_text"].flag_or(false);
}

void RunSetup::note_resumed(const std::filesystem::path& results, const Notify& note) const {
  if (!names_control_tokens && !prompts.control_tokens_as_text)
    note(results.string() + " was made with control tokens allowed, and goes on so");
}

}  // namespace kvpress::detail
