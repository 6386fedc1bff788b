#include "server/request_fields.hpp"

#include <random>
#include <set>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "formats/gguf.hpp"

namespace kvpress::server {
namespace {

using Names = std::set<std::string_view>;

constexpr int64_t most_top_logprobs = 20;
constexpr int64_t completion_tokens_by_default = 16;

bool is_read(std::string_view name, Endpoint endpoint) {
  static const Names common{"model",  "max_tokens",     "max_completion_tokens", "temperature", "top_p",
                            "top_k",  "stop",           "repetition_penalty",    "ignore_eos",  "seed",
                            "stream", "stream_options", "compression_ratio",     "press",       "cache_salt",
                            "n",      "logprobs"};
  static const Names of_chats{
      "messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs"};
  static const Names of_completions{"prompt", "echo", "add_special_tokens"};
  return common.contains(name) || (endpoint == Endpoint::chat ? of_chats : of_completions).contains(name);
}

bool changes_no_answer(std::string_view name) {
  static const Names names{"user",
                           "metadata",
                           "store",
                           "service_tier",
                           "safety_identifier",
                           "request_id",
                           "prediction",
                           "prompt_cache_key",
                           "prompt_cache_retention",
                           "priority",
                           "prompt_cache_options"};
  return names.contains(name);
}

/// Fields that are not supported, each with the value that asks for nothing. Clients and routers send these unasked.
const Json& neutral_values() {
  static const Json values = Json::parse(R"({
    "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "response_format": {"type": "text"},
    "modalities": ["text"], "reasoning_effort": "none", "best_of": 1, "suffix": "", "echo": false, "top_logprobs": 0,
    "min_p": 0, "min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": true, "add_generation_prompt": true,
    "continue_final_message": false, "include_stop_str_in_output": false, "no_stop_trim": false,
    "separate_reasoning": true, "stream_reasoning": true, "return_hidden_states": false, "use_beam_search": false,
    "return_token_strs": false, "include_reasoning": true, "add_special_tokens": false
  })");
  return values;
}

double number_within(const Field& field, double fallback, double lowest, double highest) {
  if (!field) return fallback;
  if (field.number() < lowest || field.number() > highest)
    field.refuse(fmt::format("must be from {} to {}", lowest, highest));
  return field.number();
}

/// Where a request, or a checkpoint, says how tokens are drawn.
struct SamplingFields {
  Field temperature;
  Field top_p;
  Field top_k;
  Field repetition_penalty;

  static SamplingFields of(const Field& object) {
    return {object["temperature"], object["top_p"], object["top_k"], object["repetition_penalty"]};
  }
};

/// Sets those that are present.
void read_sampling(const SamplingFields& fields, GenerateOptions& options) {
  options.temperature = number_within(fields.temperature, options.temperature, 0, 100);
  options.top_p = number_within(fields.top_p, options.top_p, 0, 1);
  // Clients write -1 for no limit, and a top_p of 0 for the likeliest token alone.
  if (fields.top_k) options.top_k = std::max<int64_t>(0, fields.top_k.integer(-1));
  if (options.top_p == 0) {
    options.top_p = 1;
    options.temperature = 0;
  }
  options.repetition_penalty = number_within(fields.repetition_penalty, options.repetition_penalty, 0.01, 100);
}

std::vector<std::string> stop_strings(const Field& stop) {
  if (!stop) return {};
  std::vector<std::string> all;
  for (const Field& one : stop.is_text() ? std::vector{stop} : at_most(stop, 64)) {
    if (!one.text().empty()) all.push_back(one.text());
  }
  return all;
}

std::optional<int64_t> top_logprobs_of(const Field& request, Endpoint endpoint) {
  const Field wanted = request["logprobs"];
  if (endpoint == Endpoint::completion)
    return wanted ? std::optional(wanted.integer(0, most_top_logprobs)) : std::nullopt;
  const Field top = request["top_logprobs"];
  const int64_t count = top ? top.integer(0, most_top_logprobs) : 0;
  if (wanted.flag_or(false)) return count;
  if (count > 0) top.refuse("needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

void refuse_unsupported_fields(const Field& request, Endpoint endpoint, std::string_view also_read) {
  for (const auto& entry : request.json().items()) {
    const std::string& name = entry.key();
    if (entry.value().is_null() || is_read(name, endpoint) || (name == also_read && !name.empty()) ||
        changes_no_answer(name))
      continue;
    const auto neutral = neutral_values().find(name);
    const bool is_known = neutral != neutral_values().end();
    if (is_known && *neutral == entry.value()) continue;
    const std::string shown = name.substr(0, 100);
    throw ApiError(400,
                   fmt::format("{}: {} is not supported here{}", request_source, shown,
                               is_known ? ", except as " + neutral->dump() : ""),
                   "unsupported_parameter", shown);
  }
}

std::vector<Field> at_most(const Field& list, size_t most) {
  if (list.is_list() && list.json().size() > most) list.refuse(fmt::format("may have at most {} items", most));
  return list.items();
}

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

AnswerFields::AnswerFields(const Field& request, Endpoint endpoint, const SamplingDefaults& defaults)
    : generate(defaults.generate),
      max_tokens(endpoint == Endpoint::chat ? defaults.max_tokens : completion_tokens_by_default),
      answers(request["n"] ? request["n"].integer(1, 128) : 1),
      top_logprobs(top_logprobs_of(request, endpoint)),
      echo(request["echo"].flag_or(false)),
      stream(request["stream"].flag_or(false)),
      stream_usage(request["stream_options"]["include_usage"].flag_or(false)) {
  read_sampling(SamplingFields::of(request), generate);
  generate.ignore_stop_tokens = request["ignore_eos"].flag_or(false);
  generate.stop = stop_strings(request["stop"]);
  generate.validate();

  if (const Field given = request["seed"]) {
    if (!given.json().is_number_integer()) given.refuse("must be a whole number of 64 bits");
    seed = given.json().get<uint64_t>();
  }
  const Field limit = request["max_completion_tokens"].otherwise(request["max_tokens"]);
  if (limit) max_tokens = limit.integer(endpoint == Endpoint::chat ? 1 : 0);
  asks_for_tokens = limit || endpoint == Endpoint::completion;
}

GenerateOptions AnswerFields::options_for(int64_t index) const {
  GenerateOptions options = generate;
  const uint64_t first = seed ? *seed : std::random_device()();
  options.seed = index == 0 ? first : detail::mix(first, index);
  return options;
}

}  // namespace kvpress::server
