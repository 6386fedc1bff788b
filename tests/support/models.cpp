#include "support/models.hpp"

#include <fmt/format.h>

#include <numeric>
#include <random>
#include <sstream>

namespace kvpress::test {

at::Device device() {
  const char* const name = std::getenv("KVPRESS_TEST_DEVICE");
  return parse_device(name != nullptr ? name : "cpu");
}

bool is_pretend_gpu() { return device().is_cuda() && !at::Context::hasCUDART(); }

const Pipeline& tiny(const std::string& family, at::ScalarType dtype) {
  static std::map<std::pair<std::string, at::ScalarType>, Pipeline> loaded;
  if (!loaded.contains({family, dtype}))
    loaded.emplace(std::pair(family, dtype), Pipeline::load(tiny_model(family), {dtype, {device()}}));
  return loaded.at({family, dtype});
}

std::filesystem::path real_model_folder() {
  try {
    return find_checkpoint(real_model_name);
  } catch (const NotDownloaded& missing) {
    if (std::getenv("KVPRESS_REQUIRE_MODEL") != nullptr) throw;
    SKIP(missing.what());
  }
  return {};
}

void copy_model(const std::string& family, const std::filesystem::path& folder, const json& config_patch) {
  copy(tiny_model(family), folder,
       std::filesystem::copy_options::recursive | std::filesystem::copy_options::overwrite_existing);
  json config = read_json(folder / "config.json");
  config.merge_patch(config_patch);
  write_bytes(folder / "config.json", config.dump());
}

json read_json(const std::filesystem::path& file) { return json::parse(read_bytes(file)); }

std::vector<json> read_json_lines(const std::filesystem::path& file) {
  std::istringstream stream(read_bytes(file));
  std::vector<json> lines;
  for (std::string line; std::getline(stream, line);) lines.push_back(json::parse(line));
  return lines;
}

std::string asset(const std::string& name) {
  return json(source_dir() / "tests/fixtures/conformance/assets" / name).dump();
}

const std::map<std::string, std::string>& sample_specs() {
  static const auto specs = [] {
    const std::string every = "compression_interval=4";
    const std::map<std::string, std::string> arguments{
        {"auto", "shrink=16"},
        {"block", "keydiff, block_size=16"},
        {"cam", "knorm, target_size=24, " + every},
        {"chunk", "keydiff, chunk_length=30"},
        {"composed", "adakv(snapkv, compression_ratio=0.25), knorm"},
        {"compression_ratio_decoding", "keydiff, " + every},
        {"critical_kv", "snapkv(window_size=8)"},
        {"decoding", "snapkv(window_size=4), target_size=24, " + every},
        {"dms", "kvzap(path=" + asset("kvzap-mlp") + "), threshold=0, sliding_window_size=4, decoding=true"},
        {"duo_attention", "path=" + asset("duo_attention.safetensors")},
        {"expected_attention_stats", "stats_folder=" + asset("query_statistics.safetensors")},
        {"fastkvzip", "path=" + asset("fastkvzip.safetensors")},
        {"filtering", "knorm"},
        {"key_rerotation", "knorm"},
        {"kvzap", "path=" + asset("kvzap-linear")},
        {"lukv", "path=" + asset("lukv.safetensors")},
        {"merging", "knorm"},
        {"per_layer_compression", "knorm, compression_ratios=[0.25, 0.5, 0.75]"},
        {"prefill_decoding", "adakv, decoding(keydiff, target_size=24, " + every + ")"},
        {"proactive", "prototype_path=" + asset("prototypes.safetensors")},
        {"pyramidkv", "window_size=2, beta=4"},
        {"qfilter", "path=" + asset("qfilter.safetensors")},
        {"random_control", "window_size=4"},
        {"restorekv", "path=" + asset("restorekv")},
        {"simlayerkv", "lazy_threshold=0.01, n_recent=16"},
        {"think", "key_channel_compression_ratio=0.25"},
        {"triattention", "path=" + asset("triattention-qwen3.safetensors")},
        {"uniform_filtering", "keydiff"}};
    std::map<std::string, std::string> all;
    for (const PressDescription& press : builtin_presses().describe()) {
      all[press.name] =
          arguments.contains(press.name) ? fmt::format("{}({})", press.name, arguments.at(press.name)) : press.name;
    }
    return all;
  }();
  return specs;
}

std::vector<std::string> specs_without_assets() {
  std::vector<std::string> specs;
  for (const auto& entry : sample_specs()) {
    if (entry.second.find("conformance/assets") == std::string::npos) specs.push_back(entry.second);
  }
  return specs;
}

AnyPress active_press(const std::string& spec, double ratio) {
  try {
    return make_press(spec, Budget::ratio(ratio));
  } catch (const TakesNoBudget&) {
    return make_press(spec);
  }
}

std::vector<TokenId> random_tokens(int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(3 + random() % 1300);
  return tokens;
}

Session prefilled(const Model& model, const AnyPress& press, int64_t tokens, const SessionOptions& options,
                  int64_t chunk) {
  Session session(model.info(), press, options);
  model.prefill(session, random_tokens(tokens), {.chunk = chunk});
  return session;
}

Generation continued(const Model& model, Session session, int64_t new_tokens, uint64_t question_seed) {
  return generate(model, {std::move(session),
                          random_tokens(5, question_seed),
                          {.max_new_tokens = new_tokens, .ignore_stop_tokens = true}});
}

at::Tensor logits_of_steps(const Model& model, std::span<Session> sessions, const std::vector<int64_t>& sizes) {
  std::vector<at::Tensor> logits;
  for (const int64_t size : sizes) {
    const std::vector<TokenId> tokens = random_tokens(size, 100 + logits.size());
    std::vector<Model::Feed> batch;
    for (int64_t i = 0; i < size; ++i) batch.push_back({&sessions[i], {&tokens[i], 1}, Phase::generated});
    logits.push_back(model.forward(batch));
  }
  return at::cat(logits);
}

at::Tensor all_logits(const Model& model, std::span<const TokenId> tokens) {
  Session session(model.info());
  return model.forward(session, tokens, Phase::context, Logits::all);
}

std::vector<TokenId> token_list(const at::Tensor& tokens) {
  return {tokens.const_data_ptr<TokenId>(), tokens.const_data_ptr<TokenId>() + tokens.numel()};
}

double relative_error(const at::Tensor& got, const at::Tensor& exact) {
  const at::Tensor wide = exact.to(at::kCPU, at::kDouble);
  return ((got.to(at::kCPU, at::kDouble) - wide).norm() / wide.norm().clamp_min(1e-300)).item<double>();
}

double max_difference(const at::Tensor& a, const at::Tensor& b) {
  REQUIRE(a.sizes() == b.sizes());
  return (a.cpu() - b.cpu()).abs().max().item<double>();
}

double max_difference(const std::vector<float>& a, const std::vector<float>& b) {
  return max_difference(at::tensor(a), at::tensor(b));
}

std::vector<int32_t> span_of(int32_t begin, int32_t end) {
  std::vector<int32_t> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

std::vector<int32_t> joined(std::vector<int32_t> first, const std::vector<int32_t>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace kvpress::test
