#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace kvpress {

/// UTF-8 from the bytes of a text file in UTF-8, UTF-16 or UTF-32, without any byte-order mark. Line ends stay as they
/// are. Bytes that are not text are an error that names `source` and the line.
std::string decode_text(std::string_view bytes, std::string_view source);
/// The same from any `encoding` that ICU knows, such as "windows-1252" or "gb18030". An empty name means Unicode, and a
/// byte-order mark overrules the name.
std::string decode_text(std::string_view bytes, std::string_view source, const std::string& encoding);

/// decode_text() of a file or a pipe, of at most 4 GiB.
std::string read_text_file(const std::filesystem::path& file);
std::string read_text_file(const std::filesystem::path& file, const std::string& encoding);

}  // namespace kvpress
