#pragma once

#include "model/families.hpp"

// A config can describe another model than the decoder would run. These refuse it, by the field's name.
namespace kvpress::detail {

/// `whole` is the file, and `config` the text model's part of it, with the family's defaults.
void refuse_unsupported_settings(const Field& whole, const Field& config, const Family& family);

/// Refuses a checkpoint that brings a class of its own in place of the family's.
void refuse_own_code(const Field& whole, const Family& family);

}  // namespace kvpress::detail
