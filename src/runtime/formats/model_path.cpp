#include "formats/model_path.hpp"

#include <kvpress/core/hub.hpp>

#include "core/fail.hpp"
#include "core/snapshot.hpp"
#include "formats/special_tokens.hpp"

namespace kvpress::detail {
namespace {

void require_weights(const std::string& name, const Snapshot& snapshot) {
  const std::string whole = "model.safetensors";
  const std::string index = "model.safetensors.index.json";
  if (snapshot.has(whole)) return;
  if (!snapshot.has(index)) throw NotDownloaded(name, whole + " or " + index);
  const Json document = read_json(snapshot.folder() / index);
  for (const Json& shard : Field(document, snapshot.folder() / index)["weight_map"].json()) {
    if (shard.is_string()) snapshot.require(shard.get<std::string>());
  }
}

void require_text_files(const Snapshot& snapshot) {
  for (const char* const file : {"tokenizer.json", "tokenizer_config.json"}) {
    if (snapshot.is_published(file).value_or(true)) snapshot.require(file);
  }
  for (const char* const file : {"generation_config.json", "special_tokens_map.json", "chat_template.jinja"})
    snapshot.require_if_published(file);
  // These are read only in want of others, and transformers does not fetch them otherwise.
  const Json config = read_optional(snapshot.folder() / "tokenizer_config.json");
  if (!config.contains("added_tokens_decoder")) snapshot.require_if_published("added_tokens.json");
  const bool config_has_template = config.contains("chat_template") && !config["chat_template"].is_null();
  if (!config_has_template && !snapshot.has("chat_template.jinja")) snapshot.require_if_published("chat_template.json");
}

}  // namespace

std::filesystem::path find_model(const std::string& name) {
  std::error_code error;
  if (std::filesystem::is_regular_file(name, error)) return name;
  if (name.ends_with(".gguf") && !std::filesystem::exists(name, error)) fail("there is no file {}", name);
  const Snapshot snapshot(name);
  if (snapshot.is_from_hub()) {
    require_weights(name, snapshot);
    snapshot.require("config.json");
    require_text_files(snapshot);
  }
  return snapshot.folder();
}

}  // namespace kvpress::detail
