#include "model/unsupported.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace kvpress::detail {
namespace {

void refuse_hybrid_parts(const Field& config) {
  const Field types = config["layer_types"].otherwise(config["layers_block_type"]);
  if (!types) types.refuse("is missing, which makes every layer a Mamba layer; only attention is supported");
  for (const Field& type : types.items()) {
    if (type.text() != "attention" && type.text() != "full_attention")
      type.refuse(fmt::format("is {:?}, but only attention layers are supported", type.text()));
  }
  const Field experts = config["num_local_experts"];
  if (experts.integer(0) > 0) experts.refuse("must be 0, as experts are not supported for this architecture");
  const Field positions = config["position_embedding_type"];
  if (positions.text_or("") != "rope") positions.refuse("must be \"rope\", as nothing else is supported");
}

void refuse_other_layers(const Field& types) {
  if (!types) return;
  for (const Field& type : types.items()) {
    if (type.text() != "sliding_attention" && type.text() != "full_attention" && type.text() != "attention")
      type.refuse("is not a supported kind of layer");
  }
}

/// In lower case and without underscores, so that a model_type compares with the name of a class.
std::string plain_letters(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (c != '_') letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

bool is_class_of(const Family& family, std::string_view name) {
  const std::string letters = plain_letters(name);
  return std::ranges::any_of(std::array{family.name, family.alias.value_or(family.name)}, [&](std::string_view own) {
    return letters == plain_letters(own) + "forcausallm" || letters == plain_letters(own) + "model";
  });
}

}  // namespace

void refuse_unsupported_settings(const Field& whole, const Field& config, const Family& family) {
  for (const Field& level : {config, whole}) {
    for (const char* const key : {"quantization_config", "attn_logit_softcapping", "final_logit_softcapping"}) {
      if (level[key]) level[key].refuse("is not supported");
    }
    if (!level["is_causal"].flag_or(true)) level["is_causal"].refuse("is false, but only causal models are supported");
    if (level["use_bidirectional_attention"].flag_or(false))
      level["use_bidirectional_attention"].refuse("is not supported");
  }
  family.may_be_hybrid ? refuse_hybrid_parts(config) : refuse_other_layers(config["layer_types"]);
}

void refuse_own_code(const Field& whole, const Family& family) {
  const Field map = whole["auto_map"];
  if (!map.is_object()) return;
  const Field listed = whole["architectures"];
  for (const auto& entry : map.json().items()) {
    if (!entry.key().starts_with("AutoModel")) continue;
    const Field target = map[entry.key()];
    const std::string path = target.text_or("");
    const std::string name = path.substr(path.rfind('.') + 1);
    const bool is_listed = listed.is_list() && std::count(listed.json().begin(), listed.json().end(), name) > 0;
    // Phi-3 and others still carry the code from before transformers had their class.
    if (target && (entry.key() == "AutoModelForCausalLM" || is_listed) && !is_class_of(family, name)) {
      target.refuse(fmt::format("is {:?}: the model has code of its own, which is not run and may differ from {}", path,
                                family.name));
    }
  }
}

}  // namespace kvpress::detail
