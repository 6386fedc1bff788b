#pragma once

#include <stdexcept>

namespace kvpress {

/// The base of every exception that the library throws. Messages are one line and name the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's arguments or files are at fault. The program exits with status 2 on these.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A cache would have passed its limit in bytes.
class OverCacheLimit : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace kvpress
