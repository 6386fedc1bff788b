#include "support/gguf.hpp"

#include "support/errors.hpp"
#include "support/files.hpp"

namespace kvpress::test {

std::filesystem::path gguf_file(std::string_view name) { return source_dir() / "tests/oracle/gguf_files" / name; }

std::string gguf_text(std::string_view text) { return gguf_number<uint64_t>(text.size()) + std::string(text); }

std::string replaced(std::string bytes, std::string_view from, std::string_view to) {
  const size_t place = bytes.find(from);
  REQUIRE(place != std::string::npos);
  return bytes.replace(place, from.size(), to);
}

}  // namespace kvpress::test
