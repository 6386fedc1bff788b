#include <unistd.h>

#include <kvpress/core/version.hpp>

#include "bindings.hpp"

namespace kvpress::python {
namespace {

py::object from_module(const char* module, const char* name) { return py::module_::import(module).attr(name); }

/// A message may quote the user's bytes, or end within a character.
py::object readable(std::string_view message) { return py::bytes(message).attr("decode")("utf-8", "replace"); }

void translate_errors(std::exception_ptr thrown) {
  const auto raise = [](const char* module, const char* type, const char* message) {
    py::set_error(from_module(module, type), readable(message));
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (Interrupted& interrupted) {
    interrupted.error.restore();
  } catch (const OverCacheLimit& error) {
    raise("libkvpress._errors", "OverCacheLimit", error.what());
  } catch (const InputError& error) {
    raise("libkvpress._errors", "InputError", error.what());
  } catch (const Error& error) {
    raise("libkvpress._errors", "Error", error.what());
  } catch (const c10::OutOfMemoryError& error) {
    raise("torch", "OutOfMemoryError", error.what_without_backtrace());
  } catch (const c10::Error& error) {
    raise("builtins", "RuntimeError", error.what_without_backtrace());
  }
}

}  // namespace

void check_signals() {
  in_python([] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
}

void warn(const std::string& message) {
  in_python([&] { from_module("libkvpress._errors", "warn")(readable(message)); });
}

detail::Downloader downloader() {
  const auto scripts = in_python([] { return from_module("sysconfig", "get_path")("scripts").cast<std::string>(); });
  return {.preferred_client = scripts + "/hf",
          .terminal = isatty(STDERR_FILENO) != 0 ? std::optional(STDERR_FILENO) : std::nullopt,
          .note = [](const std::string& /*message*/) {}};
}

}  // namespace kvpress::python

PYBIND11_MODULE(_core, module) {
  using namespace kvpress::python;
  module.attr("VERSION") = KVPRESS_VERSION;
  py::register_local_exception_translator(translate_errors);
  bind_presses(module);
  bind_scorers(module);
  bind_sessions(module);
  bind_pipeline(module);
  bind_sweeps(module);
}
