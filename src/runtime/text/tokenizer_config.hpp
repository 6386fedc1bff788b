#pragma once

#include "core/json.hpp"

namespace kvpress::detail {

/// Changes `document`, the contents of the tokenizer.json at `file`, as transformers does when it reads the files
/// beside it: they add tokens, make some special, and can say whether a text gets a space in front.
void apply_tokenizer_config(const std::filesystem::path& file, Json& document);

}  // namespace kvpress::detail
