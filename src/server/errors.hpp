#pragma once

#include "core/json.hpp"

namespace kvpress::server {

using detail::Field;
using detail::Json;
using detail::OrderedJson;

/// A refusal as a client gets it. Any other InputError counts as one with the status 400.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string code = "", std::string param = "")
      : Error(message), status_(status), code_(std::move(code)), param_(std::move(param)) {}

  static ApiError shutting_down() { return {503, "the server is shutting down", "shutting_down"}; }
  static ApiError unknown_model(const std::string& served) {
    return {404, "this server has only the model " + served, "model_not_found", "model"};
  }
  static ApiError from(const std::exception_ptr& error);

  int status() const { return status_; }
  /// In OpenAI's form.
  OrderedJson json() const;

 private:
  int status_;
  std::string code_;
  std::string param_;
};

}  // namespace kvpress::server
