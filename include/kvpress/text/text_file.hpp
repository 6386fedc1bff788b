#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace kvpress {

/// UTF-8 from the bytes of a text file in UTF-8, UTF-16 or UTF-32, without any byte-order mark. Line ends stay as they
/// are. Bytes that are not text are an error that names `source` and the line.
std::string decode_text(std::string_view bytes, std::string_view source);

/// decode_text() of a file or a pipe, of at most 4 GiB.
std::string read_text_file(const std::filesystem::path& file);

}  // namespace kvpress
