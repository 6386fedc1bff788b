#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace kvpress::test {

/// One of the files that tests/fixtures/oracle/record_gguf.py writes.
std::filesystem::path gguf_file(std::string_view name);

/// A number or a string as GGUF spells it.
template <class Number>
std::string gguf_number(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}
std::string gguf_text(std::string_view text);

/// `bytes` with the first `from`, which must be there, replaced.
std::string replaced(std::string bytes, std::string_view from, std::string_view to);

/// A file's `bytes` with more `metadata`: strings, flags, whole numbers, floats, and lists of one of these.
std::string with_metadata(std::string bytes, const nlohmann::json& metadata);

}  // namespace kvpress::test
