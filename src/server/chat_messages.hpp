#pragma once

#include "prompt/chat.hpp"
#include "server/errors.hpp"

namespace kvpress::server {

/// A request's messages and tools. `body` is the text that it was parsed from. Throws, naming the field, if they are
/// not valid.
detail::Chat read_chat(const Field& request, std::string_view body);

/// Throws for the field that the template leaves out.
[[noreturn]] void refuse_field(const Field& request, const detail::NotShown& fault);

}  // namespace kvpress::server
