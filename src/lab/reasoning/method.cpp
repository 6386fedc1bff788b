#include <kvpress/reasoning/teacher_student.hpp>

#include "core/fail.hpp"
#include "press/spec.hpp"

namespace kvpress::reasoning {
namespace {

std::string fitted_spec(const std::string& name, int64_t mem_len) {
  const std::string method = detail::fold_name(name);
  std::string snapkv = fmt::format("snapkv(window_size={})", std::clamp<int64_t>(mem_len / 4, 1, 64));
  if (method == "snapkv") return snapkv;
  if (method == "adakv") return fmt::format("adakv({})", snapkv);
  if (method == "chunkkv")
    return fmt::format("chunkkv({}, chunk_length={})", snapkv, std::clamp<int64_t>(mem_len / 4, 1, 20));
  if (method == "lagkv") return fmt::format("lagkv(lag_size={})", std::clamp<int64_t>(mem_len / 8, 2, 128));
  if (method == "entropygatedchunkkv") return fmt::format("entropy_gated_chunkkv({})", snapkv);
  if (method == "rkv") return fmt::format("rkv(window_size={})", std::clamp<int64_t>(mem_len / 4, 1, 8));
  if (method == "randomcontrol")
    return fmt::format("random_control(window_size={})", std::clamp<int64_t>(mem_len / 4, 1, 64));
  if (method != "pyramidkv") return name;
  const int64_t window = std::clamp<int64_t>(mem_len / 32, 1, 64);
  return fmt::format("pyramidkv(window_size={}, beta={})", window, std::clamp<int64_t>(mem_len / (window + 1), 1, 20));
}

}  // namespace

Method Method::make(const Registry& registry, const std::string& name, int64_t mem_len) {
  if (mem_len < 1) detail::fail("mem_len must be at least 1, but got {}", mem_len);
  const std::string control = detail::fold_name(name);
  if (control == "full") return {"full", Trace::whole, {}, mem_len};
  if (control == "notrace") return {"no_trace", Trace::none, {}, mem_len};
  if (control == "tail") return {"tail", Trace::tail, {}, mem_len};
  const AnyPress press = registry.make(fitted_spec(name, mem_len));
  try {
    return {name, Trace::whole, press.with(Budget::count(mem_len)), mem_len};
  } catch (const TakesNoBudget&) {
    return {name, Trace::whole, press, mem_len, true};
  }
}

}  // namespace kvpress::reasoning
