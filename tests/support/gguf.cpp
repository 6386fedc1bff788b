#include "support/gguf.hpp"

#include <cstring>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace kvpress::test {
namespace {

uint32_t gguf_type(const nlohmann::json& value) {
  if (value.is_array()) return 9;
  if (value.is_string()) return 8;
  if (value.is_boolean()) return 7;
  if (value.is_number_float()) return 6;
  return value < 0 ? 5 : 4;
}

std::string gguf_value(const nlohmann::json& value) {
  if (value.is_string()) return gguf_text(value.get<std::string>());
  if (value.is_boolean()) return gguf_number(value.get<bool>());
  if (value.is_number_float()) return gguf_number(value.get<float>());
  if (!value.is_array()) return gguf_number(value.get<uint32_t>());
  std::string bytes = gguf_number(gguf_type(value.at(0))) + gguf_number<uint64_t>(value.size());
  for (const nlohmann::json& item : value) bytes += gguf_value(item);
  return bytes;
}

std::string gguf_entry(std::string_view key, const nlohmann::json& value) {
  return gguf_text(key) + gguf_number(gguf_type(value)) + gguf_value(value);
}

}  // namespace

std::filesystem::path gguf_file(std::string_view name) {
  return source_dir() / "tests/fixtures/oracle/gguf_files" / name;
}

std::string gguf_text(std::string_view text) { return gguf_number<uint64_t>(text.size()) + std::string(text); }

std::string replaced(std::string bytes, std::string_view from, std::string_view to) {
  const size_t place = bytes.find(from);
  REQUIRE(place != std::string::npos);
  return bytes.replace(place, from.size(), to);
}

std::string with_metadata(std::string bytes, const nlohmann::json& metadata) {
  constexpr size_t count_offset = 16;
  constexpr size_t alignment = 32;
  std::string entries;
  for (const auto& entry : metadata.items()) entries += gguf_entry(entry.key(), entry.value());
  const size_t excess = (entries.size() + gguf_entry("filler", "").size()) % alignment;
  entries += gguf_entry("filler", std::string(alignment - excess, ' '));  // The tensors stay aligned.
  uint64_t count = 0;
  std::memcpy(&count, &bytes[count_offset], sizeof(count));
  return bytes.replace(count_offset, sizeof(count), gguf_number<uint64_t>(count + metadata.size() + 1) + entries);
}

}  // namespace kvpress::test
