#include "model/rope_config.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <numbers>

namespace kvpress::detail {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

/// Frequencies that turn less than low_freq_factor times within the trained length slow down; quick ones stay.
Rope llama3(const at::Tensor& frequencies, const Field& parameters, double trained_length) {
  const double low = parameters["low_freq_factor"].positive();
  const double high = parameters["high_freq_factor"].positive();
  if (high < low) parameters["high_freq_factor"].refuse("is below low_freq_factor");
  const at::Tensor turns = trained_length / (full_turn / frequencies);
  const at::Tensor unscaled = ((turns - low) / std::max(high - low, 1e-9)).clamp(0, 1);
  return Rope((1 - unscaled) * frequencies / parameters["factor"].positive() + unscaled * frequencies);
}

Rope yarn(const at::Tensor& frequencies, const Field& parameters, double theta, double trained_length, double factor) {
  const auto pairs = static_cast<double>(frequencies.size(0));
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(trained_length / (times * full_turn)) / std::log(theta);
  };
  double first = pair_that_turns(parameters["beta_fast"].positive_or(32));
  double last = pair_that_turns(parameters["beta_slow"].positive_or(1));
  if (parameters["truncate"].flag_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const at::Tensor scaled =
      ((at::arange(pairs, at::kFloat) - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);

  const auto magnitude = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const auto weight = [&](const char* key) { return parameters[key] ? parameters[key].number() : 0; };
  const bool weighted = weight("mscale") != 0 && weight("mscale_all_dim") != 0;
  const double by_default = weighted ? magnitude(weight("mscale")) / magnitude(weight("mscale_all_dim")) : magnitude(1);
  return Rope(frequencies / factor * scaled + frequencies * (1 - scaled),
              parameters["attention_factor"].positive_or(by_default));
}

at::Tensor slowed(const at::Tensor& frequencies, const Field& factors) {
  std::vector<float> values;
  for (const Field& factor : factors.items()) values.push_back(static_cast<float>(factor.positive()));
  if (std::ssize(values) != frequencies.size(0))
    factors.refuse(fmt::format("must hold {} numbers", frequencies.size(0)));
  return frequencies / at::tensor(values);
}

}  // namespace

RopeConfig read_rope(const Field& config, const Field& parameters, const Family& family, double fallback_theta,
                     int64_t head_dim, int64_t max_positions) {
  const double theta = parameters["rope_theta"].positive_or(fallback_theta);
  const Field share = parameters["partial_rotary_factor"].otherwise(config["partial_rotary_factor"]);
  if (share.positive_or(1) > 1) share.refuse("must be at most 1");
  const auto dim = static_cast<int64_t>(static_cast<double>(head_dim) * share.positive_or(1));
  if (dim < 2 || dim % 2 != 0) config.refuse(fmt::format("gives RoPE {} channels, but it needs an even number", dim));
  at::Tensor frequencies = Rope::standard(dim, theta).frequencies();
  // How a GGUF file states llama3's scaling.
  if (parameters["frequency_divisors"]) frequencies = slowed(frequencies, parameters["frequency_divisors"]);

  const Field type_field = parameters["rope_type"].otherwise(parameters["type"]);
  std::string type = type_field.text_or("default");
  if (type == "su" || (type == "yarn" && family.yarn_means_longrope)) type = "longrope";
  if (type == "default") return {Rope(frequencies)};
  if (type == "linear") return {Rope(frequencies / parameters["factor"].positive())};

  const Field original =
      config["original_max_position_embeddings"].otherwise(parameters["original_max_position_embeddings"]);
  const int64_t trained = original ? original.integer(2) : max_positions;
  const auto trained_length = static_cast<double>(trained);
  if (type == "llama3") return {llama3(frequencies, parameters, trained_length)};

  const double factor = parameters["factor"].positive_or(static_cast<double>(max_positions) / trained_length);
  if (type == "yarn") {
    return {.rope = yarn(frequencies, parameters, theta, trained_length, factor),
            .reach = static_cast<int64_t>(std::min(factor * trained_length, 1e9))};
  }
  if (type != "longrope") {
    type_field.refuse(fmt::format("is {:?}; supported are default, linear, llama3, yarn and longrope", type));
  }
  const double magnitude = parameters["attention_factor"].positive_or(
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained_length)));
  return {Rope(slowed(frequencies, parameters["short_factor"]), magnitude),
          LongRope{Rope(slowed(frequencies, parameters["long_factor"]), magnitude), trained}};
}

}  // namespace kvpress::detail
