#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace kvpress::test {

/// One of the files that tests/oracle/record_gguf.py writes.
std::filesystem::path gguf_file(std::string_view name);

/// A number or a string as GGUF spells it.
template <class Number>
std::string gguf_number(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}
std::string gguf_text(std::string_view text);

/// `bytes` with the first `from`, which must be there, replaced.
std::string replaced(std::string bytes, std::string_view from, std::string_view to);

}  // namespace kvpress::test
