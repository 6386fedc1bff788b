#include "server/errors.hpp"

#include "core/error_message.hpp"

namespace kvpress::server {
namespace {

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status >= 500 ? "server_error" : "invalid_request_error";
}

OrderedJson text_or_null(const std::string& text) { return text.empty() ? OrderedJson() : OrderedJson(text); }

}  // namespace

ApiError ApiError::from(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const ApiError& refusal) {
    return refusal;
  } catch (const detail::FieldError& refusal) {
    return {400, refusal.what(), "", refusal.path()};
  } catch (const OverCacheLimit& refusal) {
    return {400, refusal.what(), "cache_limit_exceeded"};
  } catch (const InputError& refusal) {
    return {400, refusal.what()};
  } catch (...) {
    return {500, detail::message_of(error)};
  }
}

OrderedJson ApiError::json() const {
  return {{"error",
           {{"message", what()},
            {"type", error_type(status_)},
            {"param", text_or_null(param_)},
            {"code", text_or_null(code_)}}}};
}

}  // namespace kvpress::server
