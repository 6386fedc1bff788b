#pragma once

#include "formats/gguf.hpp"
#include "model/checkpoint.hpp"

namespace kvpress::detail {

Checkpoint open_gguf(const std::filesystem::path& path);

/// What a GGUF file's metadata says.
ModelConfig read_gguf_config(const Gguf& file, const Family& family);

/// A view of the mapped file, which it keeps alive.
StoredTensor stored_tensor(const Gguf& file, const GgufTensor& tensor);

}  // namespace kvpress::detail
