#include <dlfcn.h>

#include <kvpress/press/plugin.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"

namespace kvpress {
namespace {

/// Reads the mark from the file's bytes, because loading a library already runs its initialisers.
void check_abi(const std::filesystem::path& file) {
  const std::string bytes = detail::read_bytes(file, int64_t{1} << 30);
  const std::string_view mark = KVPRESS_DETAIL_PLUGIN_MARK;
  const size_t found = bytes.find(mark);
  if (found == std::string::npos) detail::fail("{} is not a kvpress plugin: it lacks KVPRESS_PLUGIN", file.string());
  const std::string_view abi = bytes.c_str() + found + mark.size();
  if (abi != KVPRESS_DETAIL_PLUGIN_ABI) {
    detail::fail("the plugin {} was built against {:?}, but this is {:?}; rebuild it", file.string(),
                 abi.substr(0, 200), KVPRESS_DETAIL_PLUGIN_ABI);
  }
}

}  // namespace

void Registry::load_plugin(const std::filesystem::path& file) {
  check_abi(file);
  // Never closed: presses made from it may outlive this registry.
  void* const library = ::dlopen(absolute(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library != nullptr ? ::dlsym(library, "kvpress_register") : nullptr;
  if (entry == nullptr) detail::fail("cannot load the plugin {}: {}", file.string(), ::dlerror());
  Registry extended = *this;
  reinterpret_cast<void (*)(Registry&)>(entry)(extended);
  *this = std::move(extended);
}

}  // namespace kvpress
