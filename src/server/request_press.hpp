#pragma once

#include <kvpress/press/registry.hpp>
#include <set>

#include "server/errors.hpp"

namespace kvpress::server {

/// Makes the press that a request asks for. A request is not trusted, so that is a built-in one which reads no file,
/// with options that keep its work within a small multiple of a prefill's.
class RequestPresses {
 public:
  explicit RequestPresses(AnyPress by_default);

  /// From the fields `press` and `compression_ratio`.
  AnyPress make(const Field& request) const;

 private:
  AnyPress make_checked(const std::string& spec) const;

  AnyPress by_default_;
  Registry registry_;
  std::set<std::string> reading_files_;  ///< Folded names
};

}  // namespace kvpress::server
