#pragma once

#include "core/json.hpp"

namespace kvpress::detail {

/// A tokenizer.json as the files beside it complete it, or the tokenizer of a GGUF file in the same terms.
Json read_tokenizer_document(const std::filesystem::path& file);

/// The file that has the tokenizer of `model`, a checkpoint's folder or a GGUF file.
std::filesystem::path tokenizer_file(const std::filesystem::path& model);

}  // namespace kvpress::detail
