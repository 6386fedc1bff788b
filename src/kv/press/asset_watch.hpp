#pragma once

#include <filesystem>
#include <kvpress/press/base_press.hpp>
#include <map>

namespace kvpress::detail {

/// The files that `press` and its inner presses load as Assets for `model`, wherever they find them. Each is under
/// its place as the press names it, as in "owner/name/model.safetensors". It prepares copies of the presses to see
/// that.
std::map<std::string, std::filesystem::path> loaded_assets(const BasePress& press, const ModelInfo& model);

}  // namespace kvpress::detail
