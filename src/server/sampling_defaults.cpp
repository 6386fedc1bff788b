#include "server/sampling_defaults.hpp"

#include "formats/gguf.hpp"
#include "server/request_fields.hpp"

namespace kvpress::server {

SamplingDefaults read_sampling_defaults(const std::filesystem::path& checkpoint) {
  SamplingDefaults defaults;
  const std::filesystem::path config = checkpoint / "generation_config.json";
  if (is_regular_file(checkpoint)) {
    const detail::Gguf file(checkpoint);
    read_sampling({file["general.sampling.temp"], file["general.sampling.top_p"], file["general.sampling.top_k"],
                   file["general.sampling.penalty_repeat"]},
                  defaults.generate);
  } else if (exists(config)) {
    const Json document = detail::read_json(config);
    const Field fields(document, config);
    read_sampling(SamplingFields::of(fields), defaults.generate);
    if (!fields["do_sample"].flag_or(true)) defaults.generate.temperature = 0;
    if (fields["max_new_tokens"]) defaults.max_tokens = fields["max_new_tokens"].integer(1);
  }
  return defaults;
}

}  // namespace kvpress::server
