#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <kvpress/press/assets.hpp>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/snapshot.hpp"
#include "press/asset_watch.hpp"
#include "press/options.hpp"

namespace kvpress {
namespace {

using AssetFiles = std::map<std::string, std::filesystem::path>;

/// Set only during loaded_assets(). A press makes its Assets itself, so there is no argument to pass this by.
thread_local AssetFiles* watched_assets = nullptr;

void note_asset(const std::string& place, const std::filesystem::path& file) {
  if (watched_assets == nullptr) return;
  const std::filesystem::path named(place);
  const std::filesystem::path folder = is_regular_file(named) ? named.parent_path() : named;
  (*watched_assets)[(folder / file.filename()).lexically_normal()] = file;
}

void prepare_copies(const BasePress& press, const ModelInfo& model) {
  const std::unique_ptr<BasePress> copy = press.clone();
  for (const Option& option : copy->list_options()) {
    for (const detail::HandleBase* const inner : detail::handles_of(option)) {
      if (*inner) prepare_copies(*inner->get(), model);
    }
  }
  copy->prepare(model);
}

}  // namespace

AssetFiles detail::loaded_assets(const BasePress& press, const ModelInfo& model) {
  AssetFiles files;
  const auto stop_watching = [](AssetFiles* /*files*/) { watched_assets = nullptr; };
  const std::unique_ptr<AssetFiles, decltype(stop_watching)> watch(watched_assets = &files, stop_watching);
  prepare_copies(press, model);
  return files;
}

using detail::fail;

Assets::Assets(const std::string& place, const std::string& file_name) {
  check_place(place);
  file_ = place;
  if (!is_regular_file(file_)) {
    const detail::Snapshot snapshot(place);
    file_ = snapshot.require(file_name);
    snapshot.require_if_published("adapter_config.json");
  }
  contents_ = read_safetensors(file_);
  note_asset(place, file_);
  if (const auto config = file_.parent_path() / "adapter_config.json"; is_regular_file(config))
    note_asset(place, config);
}

void Assets::check_place(const std::string& place) {
  std::error_code error;
  if (place.empty() || std::filesystem::exists(place, error)) return;
  const std::filesystem::path path(place);
  const bool like_hub_name = std::ranges::count(place, '/') == 1 &&
                             std::isalnum(static_cast<unsigned char>(place[0])) != 0 &&
                             !exists(path.parent_path(), error) && path.extension() != ".safetensors";
  if (!like_hub_name) fail("{} does not exist", place);
}

std::string Assets::short_name(const ModelInfo& model) {
  const std::filesystem::path path = std::filesystem::path(model.name).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

at::Tensor Assets::get(const std::string& name, at::IntArrayRef shape, at::Device device) const {
  if (!contains(name)) fail("{} does not fit this model: it lacks the tensor {}", file_.string(), name);
  const at::Tensor& tensor = contents_.tensors.at(name);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 ? size > 0 : size == wanted; };
  if (!std::ranges::equal(tensor.sizes(), shape, fits)) {
    fail("{} does not fit this model: {} has the shape [{}], not [{}]", file_.string(), name,
         fmt::join(tensor.sizes(), ", "), fmt::join(shape, ", "));
  }
  const at::Tensor wide = tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (!wide.isfinite().all().item<bool>()) fail("{}: {} holds NaN or infinite values", file_.string(), name);
  return wide.to(device);
}

void Assets::check_converted(std::string_view press, const std::string& place) {
  if (place.empty()) fail("{} needs path=\"...\": its published assets, converted by tools/convert_assets.py", press);
  check_place(place);
}

std::vector<at::Tensor> Assets::by_layer(const at::Tensor& all, const ModelInfo& model) {
  std::vector<at::Tensor> parts = all.unbind();
  for (size_t layer = 0; layer < parts.size(); ++layer) parts[layer] = parts[layer].to(model.layers.at(layer).device);
  return parts;
}

Adapter Assets::adapter(const ModelInfo& model) const {
  const std::filesystem::path config_file = file_.parent_path() / "adapter_config.json";
  const detail::Json document = detail::read_json(config_file);
  const detail::Field config(document, config_file);
  if (config["use_dora"].flag_or(false)) config["use_dora"].refuse("is not supported");
  if (config["alpha_pattern"] && !config["alpha_pattern"].json().empty())
    config["alpha_pattern"].refuse("is not supported");

  Adapter result;
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    for (const std::string_view module : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                                          "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
      const std::string prefix = fmt::format("base_model.model.model.layers.{}.{}.lora_", layer, module);
      if (!contains(prefix + "A.weight")) continue;
      const int64_t queries = model.shape_of(layer).query_heads * model.shape_of(layer).head_dim;
      const int64_t in = module.ends_with("o_proj") ? queries : module.ends_with("down_proj") ? -1 : model.hidden_size;
      const at::Tensor down = get(prefix + "A.weight", {-1, in});
      const auto rank = static_cast<double>(down.size(0));
      const double scale =
          config["lora_alpha"].positive() / (config["use_rslora"].flag_or(false) ? std::sqrt(rank) : rank);
      result.factors[{layer, std::string(module.substr(module.find('.') + 1))}] = {
          down, get(prefix + "B.weight", {-1, down.size(0)}) * scale};
    }
  }
  if (2 * result.factors.size() != contents_.tensors.size()) {
    fail("{} does not fit this model: it holds more than LoRA factors of its {} layers", file_.string(),
         model.layers.size());
  }
  return result;
}

void Assets::require_version(std::string_view version) const {
  const auto stated = contents_.metadata.find("version");
  if (stated != contents_.metadata.end() && stated->second != version) {
    fail("{} has format version {:?}, but this kvpress reads version {}", file_.string(), stated->second, version);
  }
}

}  // namespace kvpress
