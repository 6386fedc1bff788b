#pragma once

// torch's own header converts tensors, which share their memory with Python's.
#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <kvpress/session/session.hpp>

#include "cli/host/downloader.hpp"

/// The module libkvpress._core. It is private: the Python files beside it give the public names and their docstrings.
namespace kvpress::python {

namespace py = pybind11;
using py::literals::operator""_a;

/// A caller's torch.autocast must not lower the precision of scores.
struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};
/// For calls that compute.
using WithoutGil = py::call_guard<NoAutocast, py::gil_scoped_release>;

/// A KeyboardInterrupt or a SystemExit on its way through the library. It is no std::exception, so that nothing takes
/// it for the failure of a press.
struct Interrupted {
  py::error_already_set error;
};

/// Calls `work` with the GIL.
auto in_python(const auto& work) {
  const py::gil_scoped_acquire gil;
  try {
    return work();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw Interrupted{std::move(error)};
    throw;
  }
}

/// Runs Python's signal handlers, and throws what they raise. A long call does this between its layers or tokens.
void check_signals();
/// Gives a PressWarning.
void warn(const std::string& message);
/// Fetches with the `hf` client that is installed beside this Python.
detail::Downloader downloader();
/// AnyPress::bound_to(), which first fetches any assets that are missing.
AnyPress bind_press(const AnyPress& press, const std::shared_ptr<const ModelInfo>& model);

/// Something of the library's that Python sees during one call. Python may keep this for longer, but cannot use it.
template <class Thing>
class Lent {
 public:
  explicit Lent(Thing& thing) : thing_(&thing) {}

  Thing& operator*() const {
    if (thing_ == nullptr) throw InputError("a view or a step is valid only during the call that it is given to");
    return *thing_;
  }
  Thing* operator->() const { return &**this; }

  /// Calls `function` with `thing` and then `arguments`. It needs the GIL.
  static py::object to(const py::object& function, Thing& thing, const auto&... arguments) {
    const py::object lent = py::cast(Lent(thing));
    const auto take_back = [](Lent* own) { own->thing_ = nullptr; };
    const std::unique_ptr<Lent, decltype(take_back)> loan(lent.cast<Lent*>(), take_back);
    return function(lent, arguments...);
  }

 private:
  Thing* thing_;
};

/// `options` with the cache type of this name, or for none or "auto" with the model's.
SessionOptions with_named_cache_type(const SessionOptions& options, const std::optional<std::string>& name);

void bind_presses(py::module_& module);
void bind_scorers(py::module_& module);
void bind_sessions(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_sweeps(py::module_& module);

}  // namespace kvpress::python
