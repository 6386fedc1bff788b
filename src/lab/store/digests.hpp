#pragma once

#include <kvpress/pipeline/pipeline.hpp>
#include <map>

#include "core/json.hpp"

// What results depend on beyond the flags, so that a rerun notices other contents at the same path.
namespace kvpress::detail {

/// Of the weights, the tokenizer, what ends a reply, and the prompt as `chat` renders it, unless the run uses no
/// template. It reads all the weights once.
OrderedJson model_digests(const Pipeline& pipeline, const std::optional<ChatOptions>& chat);

/// The assets that a press's spec names by a local path.
std::vector<std::filesystem::path> asset_files(const AnyPress& press);

/// Finds the files behind a press: the plugins that hold it and its inner presses, and its assets.
class PressFiles {
 public:
  explicit PressFiles(std::span<const std::string> plugins);

  /// `plugins`, the paths of those that it needs, and `digests`. `press` must be bound to `model`.
  OrderedJson settings_of(const AnyPress& press, const ModelInfo& model);
  /// The part of that which is known before there is a model: without the assets from the hub.
  OrderedJson named_by(const AnyPress& press);

 private:
  void add_plugin_of(const std::string& press, OrderedJson& settings);
  const std::string& digest_of(const std::filesystem::path& file);

  std::map<std::string, std::string> plugin_by_press_;
  std::map<std::filesystem::path, std::string> digests_;
};

}  // namespace kvpress::detail
