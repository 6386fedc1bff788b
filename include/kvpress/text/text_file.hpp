#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace kvpress {

/// UTF-8 from the bytes of a text file, without any byte-order mark. Line ends stay as they are. The bytes are in the
/// encoding that their mark states, else in `encoding` (any that ICU knows, such as "windows-1252" or "utf-16le"), else
/// in UTF-8. Anything else is an error that names `source` and the line.
std::string decode_text(std::string_view bytes, std::string_view source, const std::string& encoding = "");

/// decode_text() of a file or a pipe, of at most 4 GiB.
std::string read_text_file(const std::filesystem::path& file, const std::string& encoding = "");

}  // namespace kvpress
