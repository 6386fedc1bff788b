#pragma once

#include <fmt/ranges.h>

#include <kvpress/kvpress.hpp>
#include <nlohmann/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace kvpress::test {

using nlohmann::json;

constexpr const char* real_model_name = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The CPU, or what KVPRESS_TEST_DEVICE names.
at::Device device();
/// Whether that is the pretend GPU, which is slow.
bool is_pretend_gpu();

/// A tiny checkpoint, loaded once for each type.
const Pipeline& tiny(const std::string& family = "qwen3", at::ScalarType dtype = at::kFloat);
/// Skips the test if the real model is not downloaded, or under KVPRESS_REQUIRE_MODEL fails it.
std::filesystem::path real_model_folder();

/// Copies a tiny checkpoint to `folder`, and merges `config_patch` into its config.json.
void copy_model(const std::string& family, const std::filesystem::path& folder,
                const json& config_patch = json::object());
json read_json(const std::filesystem::path& file);
std::vector<json> read_json_lines(const std::filesystem::path& file);
/// For a loop over cases, which would pass if there were none: requires some.
template <typename Cases>
Cases not_empty(Cases cases) {
  REQUIRE_FALSE(cases.empty());
  return cases;
}

/// The path of a synthetic asset for the tiny qwen3, quoted for a spec.
std::string asset(const std::string& name);
/// A working spec, without a budget, for each built-in press on the tiny qwen3.
const std::map<std::string, std::string>& sample_specs();
/// Those of sample_specs() that read no file.
std::vector<std::string> specs_without_assets();
/// With a ratio of `ratio` or a budget, whichever the press takes, or else as it is.
AnyPress active_press(const std::string& spec, double ratio = 0.5);

std::vector<TokenId> random_tokens(int64_t count, uint64_t seed = 0);
Session prefilled(const Model& model, const AnyPress& press, int64_t tokens, const SessionOptions& options = {},
                  int64_t chunk = 0);
/// Greedy, past any stop token.
Generation continued(const Model& model, Session session, int64_t new_tokens, uint64_t question_seed = 1);

/// Generates a fixed token for each of the first `sizes[i]` sessions in step i, and returns all logits.
at::Tensor logits_of_steps(const Model& model, std::span<Session> sessions, const std::vector<int64_t>& sizes);

/// For each of `tokens`, from an empty session.
at::Tensor all_logits(const Model& model, std::span<const TokenId> tokens);
/// Of an int32 tensor.
std::vector<TokenId> token_list(const at::Tensor& tokens);

double relative_error(const at::Tensor& got, const at::Tensor& exact);
double max_difference(const at::Tensor& a, const at::Tensor& b);
double max_difference(const std::vector<float>& a, const std::vector<float>& b);
std::vector<int32_t> span_of(int32_t begin, int32_t end);
std::vector<int32_t> joined(std::vector<int32_t> first, const std::vector<int32_t>& second);

}  // namespace kvpress::test
