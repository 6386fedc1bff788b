#include "support/files.hpp"

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace kvpress::test {
namespace {

/// Tests may be built on one machine and run on another.
std::filesystem::path folder_from(const char* variable, const char* when_built) {
  const char* const moved = std::getenv(variable);
  return moved != nullptr ? moved : when_built;
}

}  // namespace

std::filesystem::path source_dir() { return folder_from("KVPRESS_TEST_SOURCE_DIR", KVPRESS_SOURCE_DIR); }
std::filesystem::path binary_dir() { return folder_from("KVPRESS_TEST_BUILD_DIR", KVPRESS_BINARY_DIR); }

std::filesystem::path tiny_model(std::string_view family) {
  return source_dir() / "tests/fixtures/conformance/models" / family;
}

std::string read_bytes(const std::filesystem::path& file) {
  const std::ifstream stream(file, std::ios::binary);
  if (!stream) throw std::runtime_error("cannot read " + file.string());
  std::ostringstream bytes;
  bytes << stream.rdbuf();
  return bytes.str();
}

void write_bytes(const std::filesystem::path& file, std::string_view bytes) {
  std::filesystem::create_directories(file.parent_path());
  std::ofstream stream(file, std::ios::binary);
  if (!(stream << bytes).flush()) throw std::runtime_error("cannot write " + file.string());
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "kvpress-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace kvpress::test
