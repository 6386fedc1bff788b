#include <cstdio>
#include <cstdlib>

namespace kvpress::test {
namespace {

/// LibTorch takes a tenth of a second to unregister its ops at exit, which is longer than most cases take. Handlers run
/// in reverse order, so what the cases made is still destroyed, and only what the libraries made at their start is not.
[[maybe_unused]] const int skips_unloading = on_exit(
    [](int status, void* /*argument*/) {
      std::fflush(nullptr);
      std::_Exit(status);
    },
    nullptr);

}  // namespace
}  // namespace kvpress::test
