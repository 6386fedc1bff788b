#include "model/checkpoint.hpp"

#include <cstring>
#include <kvpress/core/safetensors.hpp>
#include <set>

#include "core/fail.hpp"
#include "core/tensor_digest.hpp"
#include "model/gguf_checkpoint.hpp"

namespace kvpress::detail {
namespace {

std::set<std::string> shard_names(const std::filesystem::path& folder) {
  const std::filesystem::path index = folder / "model.safetensors.index.json";
  if (exists(folder / "model.safetensors")) return {"model.safetensors"};
  if (!exists(index)) fail("{} has neither model.safetensors nor model.safetensors.index.json", folder.string());
  const Json document = read_json(index);
  const Field map = Field(document, index)["weight_map"];
  std::set<std::string> names;
  for (const auto& entry : map.json().items()) {
    const std::string& name = map[entry.key()].text();
    if (name.find('/') != std::string::npos) map[entry.key()].refuse("must name a file in the same folder");
    names.insert(name);
  }
  return names;
}

std::string standard_name(const std::string& name) {
  if (name.starts_with("language_model.")) return name.substr(std::strlen("language_model."));
  if (name.starts_with("model.language_model.")) return "model." + name.substr(std::strlen("model.language_model."));
  const bool bare = name.starts_with("layers.") || name.starts_with("embed_tokens.") || name.starts_with("norm.");
  return bare ? "model." + name : name;
}

at::ScalarType type_of_matrices(const Checkpoint& checkpoint) {
  for (const char* const name : {embedding_name, head_name}) {
    if (checkpoint.tensors.contains(name)) return checkpoint.tensors.at(name).data.scalar_type();
  }
  fail("{}: the checkpoint lacks the tensor {}", checkpoint.source, embedding_name);
}

Checkpoint open_folder(const std::filesystem::path& folder) {
  Checkpoint checkpoint{.config = read_config(folder), .source = folder.string()};
  for (const std::string& shard : shard_names(folder)) {
    for (const auto& [name, tensor] : read_safetensors(folder / shard).tensors) {
      StoredTensor stored{.data = tensor, .shape = tensor.sizes().vec(), .name = standard_name(name)};
      if (!checkpoint.tensors.emplace(standard_name(name), std::move(stored)).second)
        fail("{}: two shards hold {}", folder.string(), name);
    }
  }
  return checkpoint;
}

}  // namespace

bool Checkpoint::is_quantized() const {
  return std::ranges::any_of(tensors, [](const auto& entry) { return entry.second.blocks.has_value(); });
}

Checkpoint open_checkpoint(const std::filesystem::path& path) {
  Checkpoint checkpoint = is_directory(path) ? open_folder(path) : open_gguf(path);
  if (!checkpoint.is_quantized()) checkpoint.dtype = checkpoint.config.dtype.value_or(type_of_matrices(checkpoint));
  return checkpoint;
}

uint64_t digest_tensors(uint64_t state, const Checkpoint& checkpoint) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [name, stored] : checkpoint.tensors)
    tensors[stored.blocks ? fmt::format("{} in type {}", name, static_cast<int>(*stored.blocks)) : name] = stored.data;
  return digest(state, tensors);
}

}  // namespace kvpress::detail
